"""What `popcnn train` runs: the loop, its batches and its workers."""
