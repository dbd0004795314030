"""What a network computes: typed tensors, operations, and the file that holds them."""
