"""What binary and integer training share: the loop, checkpoints and workers."""
