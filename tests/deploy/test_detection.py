"""An exported detector gives `Detector`'s boxes."""

from dataclasses import replace

import numpy as np
import pytest

import popcnn
from popcnn.runtime.model import network_of
from popcnn.vision import Detections, Detector
from tests.deploy.machines import MACHINES
from tests.support.detectors import assert_same_boxes, random_image, rows_of, toy_detector
from tests.support.families import FORMS, write_export

MAIN = """
#include "net.h"
void receive(void *bytes, unsigned size);
void send(const void *bytes, unsigned size);

static _Alignas(NET_WORKSPACE_ALIGNMENT) unsigned char workspace[NET_WORKSPACE_BYTES];
static uint8_t pixels[NET_INPUT_SIZE];
static net_box boxes[2001];

int main(void) {
    struct { float threshold; int32_t capacity; } call;
    receive(&call, sizeof call);
    receive(pixels, sizeof pixels);
    for (unsigned i = 0; i < sizeof workspace; i++) workspace[i] = 255;
    int32_t count = net_detect(pixels, call.threshold, NET_IOU, boxes, call.capacity, workspace);
    send(boxes, count * sizeof *boxes);
    return boxes[call.capacity].score != 0;
}
"""


def exported(model, folder, target="native"):
    model.export(folder / "net.o", target)
    MACHINES[target].link(folder, MAIN)

    def detect(image, threshold, capacity=2000):
        given = np.float32(threshold).tobytes() + np.int32(capacity).tobytes() + image.tobytes()
        rows = np.frombuffer(MACHINES[target].execute(folder, given), np.float32).reshape(-1, 6)
        return Detections(np.column_stack([rows[:, :5], rows[:, 5].view(np.int32)]), None)

    return detect


def assert_finds_the_same(model, detect, thresholds):
    channels, *extent = model.input_shapes[0]
    image, detector = random_image(*extent, channels), Detector(model, device="reference")
    for threshold in thresholds:
        expected = rows_of(detector(image, threshold=threshold))
        assert len(expected) > 3
        assert_same_boxes(found := detect(image, threshold), expected)
    assert detect(image, threshold, capacity=3) == found[:3]
    assert detect(image, threshold, capacity=0) == detect(image, 1.0) == []


@pytest.mark.parametrize(
    ("target", "power"),
    [("native", None), ("native", 0.6), ("armv7", 0.6), ("cortex-m4", 0.6), ("wasm32", 0.6)],
    ids=str,
)
def test_darknet_heads(target, power, tmp_path):
    model = popcnn.Model(replace(network_of(toy_detector()), distance_power=power))
    assert_finds_the_same(model, exported(model, tmp_path, target), (0.0, 0.25, 0.6))


@pytest.mark.parametrize("form", FORMS)
def test_named_heads(form, tmp_path):
    model = popcnn.load(write_export(tmp_path, form)).with_head(FORMS[form])
    assert_finds_the_same(model, exported(model, tmp_path), (0.0, 0.5))
