"""Lengths that depend on the data, against ONNX Runtime."""

import numpy as np
import pytest

from popcnn import ModelError
from popcnn.formats.onnx.export import to_onnx
from popcnn.formats.onnx.ragged import with_spare_entries
from popcnn.runtime.model import network_of
from tests.formats.onnx.graphs import Sketch, as_list, imported, runtime_outputs


def assert_same(model, proto, *inputs, device="reference"):
    results = as_list(model.compile(device)(*inputs))
    for result, wanted in zip(results, runtime_outputs(proto, *inputs), strict=True):
        np.testing.assert_array_equal(result, with_spare_entries(wanted, result.shape), strict=True)


def detector_tail():
    """As Ultralytics exports it: mask, suppress, keep the first few, and pad."""
    s = Sketch()
    rows = s.Gather(s.input(1, 60, 5), 0)
    passed = s.Transpose(s.NonZero(s.Greater(s.Gather(rows, 4, axis=1), 0.5)))
    rows = s.GatherND(rows, passed)
    boxes, scores = s.Split(rows, [4, 1], axis=1, outputs=2)
    boxes, scores = s.Unsqueeze(s.Mul(boxes, 2.0), [0]), s.Reshape(scores, [1, 1, -1])
    kept = s.NonMaxSuppression(boxes, scores, [2**63 - 1], np.float32([0.2]))
    best = s.Gather(rows, s.Slice(s.Gather(kept, 2, axis=1), [0], [12]))
    missing = s.Mul(s.Sub([12], s.Shape(best, end=1)), 5)
    padded = s.Pad(s.Reshape(best, [-1]), s.Concat([0], missing, axis=0), -7.0)
    return s, s.model(s.Reshape(padded, [1, 12, 5]))


@pytest.mark.parametrize(
    "device", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_detectors_tail(device):
    s, proto = detector_tail()
    images = s.normal(3, 60, 5) + np.float32([[[0, 0, 0, 0, lift]] for lift in (2, -1, -9)])
    expected = np.concatenate([runtime_outputs(proto, x[None])[0] for x in images])
    many, some, none = (expected[..., 4] != -7).sum(1)
    assert 12 == many > some > none == 0
    np.testing.assert_array_equal(imported(proto).compile(device)(images), expected)


def test_an_export_runs_on_a_batch_and_loads_again():
    s, proto = detector_tail()
    model, images = imported(proto), s.normal(3, 60, 5) - np.float32([0, 1, 9])[:, None, None]
    exported, expected = to_onnx(network_of(model)), model.compile("reference")(images)
    np.testing.assert_array_equal(runtime_outputs(exported, images)[0], expected)
    np.testing.assert_array_equal(imported(exported).compile("reference")(images), expected)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_suppression_of_several_batches_and_classes(centred, device):
    s = Sketch()
    inputs = s.input(2, 50, 4), s.input(2, 3, 50), [9], np.float32([0.1]), s.input(1)
    rows = s.NonMaxSuppression(*inputs, center_point_box=centred)
    proto = s.model(rows, s.Cast(rows, to=1))
    scores = (4 * s.normal(2, 3, 50)).round()
    assert_same(imported(proto), proto, s.normal(2, 50, 4), scores, np.float32([3]), device=device)


def test_spare_rows_are_minus_one_or_zero():
    s = Sketch()
    places = s.NonZero(s.input(1, 3))
    engine = imported(s.model(places, s.Add(s.Cast(places, to=1), 5.0))).compile("reference")
    whole, floats = engine(np.float32([[0, 0, np.nan]]))
    assert (whole.tolist(), floats.tolist()) == ([[0, -1, -1], [2, -1, -1]], [[5, 0, 0], [7, 0, 0]])


def positives(s):
    x = s.input(1, 6, 2)
    return s.GatherND(x, s.Transpose(s.NonZero(s.Greater(s.Gather(x, 0, axis=2), 0.0))))


@pytest.mark.parametrize(
    "use",
    [
        lambda s, x: s.ReduceMax(x, [1]),
        lambda s, x: s.Transpose(s.Add(x, 1.0)),
        lambda s, x: s.Concat(x, s.ConstantOfShape(s.Shape(x)), axis=1),
        lambda s, x: s.Mul(x, s.Cast(s.Gather(s.Shape(x), 1), to=1)),
        lambda s, x: s.Slice(s.Reshape(x, [-1]), [0], [5]),
        lambda s, x: s.Tile(x, [1, 2]),
        lambda s, x: s.Pad(x, [0, 1, 0, 2], 3.0),
        lambda s, x: s.NonZero(s.Greater(x, 0.0)),
    ],
)
def test_what_treats_each_entry_alone(use):
    s = Sketch()
    proto = s.model(use(s, positives(s)))
    model = imported(proto)
    for lift in (-0.5, 0.5, 9):
        assert_same(model, proto, s.normal(1, 6, 2) + np.float32(lift))


@pytest.mark.parametrize(
    "use",
    [
        lambda s, x: s.ReduceMax(x, [0]),
        lambda s, x: s.Softmax(x, axis=0),
        lambda s, x: s.Concat(x, x, axis=0),
        lambda s, x: s.Tile(x, [2, 1]),
        lambda s, x: s.Reshape(x, [2, -1]),
        lambda s, x: s.Reshape(s.Transpose(x), [-1]),
        lambda s, x: s.Slice(x, [-1], [-99], [0], [-1]),
        lambda s, x: s.Slice(x, [0], [-1]),
        lambda s, x: s.Gather(x, -1),
        lambda s, x: s.Pad(x, [0, 0, 1, 0]),
        lambda s, x: s.Pad(x, s.Concat(s.Sub([6], s.Shape(x, end=1)), [0, 0, 0], axis=0)),
        lambda s, x: s.MatMul(s.Transpose(x), x),
        lambda s, x: s.Div(x, s.Cast(s.Size(x), to=1)),
        lambda s, x: s.Shape(x),
    ],
)
def test_any_other_use_is_refused(use):
    s = Sketch()
    with pytest.raises(ModelError, match="a length that is only known at run time"):
        imported(s.model(use(s, positives(s))))
