"""What `popcnn train` runs: the loop, its batches, its checkpoints and its workers."""
