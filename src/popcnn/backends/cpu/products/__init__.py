"""The inner loops. Each leaves the sums of one tile and one block of channels in scratch."""
