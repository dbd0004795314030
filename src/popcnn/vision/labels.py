"""Now in `arguments`."""

from popcnn.vision.arguments import read_labels, with_labels_from

__all__ = ["read_labels", "with_labels_from"]
