"""Networks and layers on the GPU, beside their twins in PyTorch."""
