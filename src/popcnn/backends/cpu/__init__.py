"""The CPU back end: stages to LLVM IR, IR to machine code, and the threads that run it."""
