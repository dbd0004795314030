"""Images in; labels, boxes and drawings out."""

from popcnn.vision.classifier import Classification, Classifier
from popcnn.vision.detections import Detection, Detections
from popcnn.vision.detector import Detector
from popcnn.vision.images import read_picture

__all__ = ["Classification", "Classifier", "Detection", "Detections", "Detector", "read_picture"]
