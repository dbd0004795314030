"""Images and videos in; labels and boxes out."""

from popcnn.vision.classifier import Classification, Classifier
from popcnn.vision.detector import Detection, Detections, Detector
from popcnn.vision.drawing import draw_boxes
from popcnn.vision.images import read_picture
from popcnn.vision.videos import Frame, VideoWriter, read_video

__all__ = [
    "Classification",
    "Classifier",
    "Detection",
    "Detections",
    "Detector",
    "Frame",
    "VideoWriter",
    "draw_boxes",
    "read_picture",
    "read_video",
]
