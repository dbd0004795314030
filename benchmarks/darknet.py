"""Darknet models for tests and benchmarks: trained ones, and any cfg with seeded weights.

model = trained(shared, "yolo-fastest-1.1")
model = seeded(shared_cfg(shared, "yolov3-tiny"))      # or seeded(MOBILENET_YOLOV2)
path.write_bytes(seeded_weights(cfg))                  # the same weights, for another engine
"""

import struct
from pathlib import Path

import numpy as np

import popcnn
from popcnn.formats.darknet import build_network
from popcnn.formats.darknet.cfg import read_cfg
from popcnn.formats.darknet.weights import Weights

TRAINED = ("yolo-fastest-1.1", "yoloface-500k-v2", "tiny-yolov2-trial3")
SEEDED = ("tiny-yolo_xnor", "yolov2-tiny", "yolov2", "yolov3-tiny", "yolov4-tiny")
MOBILENET_YOLOV2 = Path(__file__).with_name("mobilenet-yolov2.cfg")
HEADER = struct.pack("<3iQ", 0, 2, 0, 0)
DARKNET_EPSILON, OPENCV_EPSILON = 1e-5, 1e-6

_RANGES = {
    "biases": (-0.1, 0.1),
    "scales": (0.5, 1.5),
    "means": (-0.1, 0.1),
    "variances": (0.5, 1.5),
    "weights": (-1, 1),
}


class SeededWeights(Weights):
    def __init__(self, seed, variance_shift=0.0):
        super().__init__()
        self._variance_shift = variance_shift
        self._uniform = np.random.RandomState(seed).uniform
        self.written = [HEADER]

    def take(self, section, counts):
        values = {part: self._uniform(*_RANGES[part], count) for part, count in counts.items()}
        if "weights" in values:
            values["weights"] *= np.sqrt(5 / (counts["weights"] // counts["biases"]))
        if "variances" in values:
            values["variances"] += self._variance_shift
        values = {part: array.astype("<f4") for part, array in values.items()}
        self.written += [array.tobytes() for array in values.values()]
        return values


def seeded(cfg, seed=0, input_shape=None):
    return popcnn.Model(build_network(*read_cfg(Path(cfg)), SeededWeights(seed), input_shape))


def seeded_weights(cfg, seed=0, epsilon=DARKNET_EPSILON):
    """The `.weights` file behind `seeded(cfg, seed)`, for a reader whose norm has this epsilon."""
    weights = SeededWeights(seed, DARKNET_EPSILON - epsilon)
    build_network(*read_cfg(Path(cfg)), weights)
    return b"".join(weights.written)


def shared_cfg(shared, name):
    return Path(shared) / "data/darknet/cfg" / f"{name}.cfg"


def trained_files(shared, name):
    """The cfg and the weights."""
    folder = Path(shared) / "data/darknet/detectors"
    return folder / f"{name}.cfg", folder / f"{name}.weights"


def trained(shared, name):
    cfg, weights = trained_files(shared, name)
    return popcnn.load(cfg, weights=weights)
