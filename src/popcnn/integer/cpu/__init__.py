"""Integer kernels on the CPU, as LLVM IR that holds no floating-point number."""
