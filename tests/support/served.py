"""An engine, a classifier and a detector, each as a call that checks its own result."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from popcnn.vision import Classifier, Detector
from tests.support.detectors import random_image, rows_of, toy_detector
from tests.support.hand_made import HAND_MADE


@dataclass
class Service:
    """It holds what the same engine gave before, to the bit."""

    answer: Any
    request: Any

    def __post_init__(self):
        self.expected = self._result()

    def __call__(self):
        np.testing.assert_equal(self._result(), self.expected)

    def _result(self):
        result = self.answer(self.request)
        return rows_of(result) if isinstance(self.answer, Detector) else result


def served_case():
    return HAND_MADE["mixed_scales_before_sign"]()


def services(device="cpu", threads=None):
    case, options = served_case(), {"device": device, "threads": threads}
    resizing = case.model.with_preprocessing(resize="stretch", interpolation="half_pixel")
    images = [random_image(20 + size, 50 - size, seed=size) for size in range(9)]
    engine = Service(case.model.compile(**options), case.pixels(64))
    np.testing.assert_array_equal(engine.expected, case.model.compile("reference")(engine.request))
    return [
        engine,
        Service(Classifier(resizing, top=3, **options), images),
        Service(Detector(toy_detector(), threshold=0.4, **options), images[0]),
    ]


def call_all(all_services):
    for service in all_services:
        service()
