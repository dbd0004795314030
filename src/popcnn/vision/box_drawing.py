"""Now in `drawing`."""

from popcnn.vision.drawing import caption_of, draw_boxes

__all__ = ["caption_of", "draw_boxes"]
