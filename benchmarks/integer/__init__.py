"""Integer training, beside its float32 twin in PyTorch."""
