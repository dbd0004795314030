"""Labelled pictures from an image folder, IDX files or an `.npz` file, as NumPy arrays."""

from popcnn.data.dataset import Dataset, Split, read_dataset

__all__ = ["Dataset", "Split", "read_dataset"]
