"""Labelled images from an image folder, IDX or CIFAR-10 files, or an `.npz` file, as arrays."""

from popcnn.data.dataset import Dataset, Split, read_dataset

__all__ = ["Dataset", "Split", "read_dataset"]
