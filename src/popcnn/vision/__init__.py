"""Images in; labels and boxes out."""

from popcnn.vision.classifier import Classification, Classifier
from popcnn.vision.detector import Detection, Detections, Detector
from popcnn.vision.images import read_picture

__all__ = ["Classification", "Classifier", "Detection", "Detections", "Detector", "read_picture"]
