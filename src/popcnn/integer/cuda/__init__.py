"""Integer kernels as CUDA C++. Each phase is one launch, and a step is one graph."""
