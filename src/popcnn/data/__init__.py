"""Labelled images: classifiers' data sets as arrays, and a detector's score on labelled boxes."""

from popcnn.data.dataset import Dataset, Split, read_dataset
from popcnn.data.detector_evaluation import ClassScore, DetectorScores, evaluate_detector

__all__ = ["ClassScore", "Dataset", "DetectorScores", "Split", "evaluate_detector", "read_dataset"]
