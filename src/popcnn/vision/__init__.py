"""Pictures in; labels and drawings out."""

from popcnn.vision.pictures import read_picture

__all__ = ["read_picture"]
