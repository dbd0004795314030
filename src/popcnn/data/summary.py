"""Now in `dataset`."""

from popcnn.data.dataset import DataSummary

__all__ = ["DataSummary"]
