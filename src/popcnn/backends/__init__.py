"""Ways to run a network: the NumPy reference, the CPU and CUDA."""
