"""An exported detector loads as the same detector, and an edited one as what its graph computes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import popcnn
from popcnn.formats.onnx.export import write_onnx
from popcnn.runtime.model import network_of
from popcnn.vision import Detector
from tests.support import Case, assert_close, darknet
from tests.support.detectors import CLASSES, random_image, rows_of, toy_detector
from tests.support.exported import change_constant, editing, run_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def reloaded(model, path):
    write_onnx(network_of(model), path)
    return popcnn.load(path)


def assert_same_detector(again, model):
    for head, wanted in zip(network_of(again).heads, network_of(model).heads, strict=True):
        np.testing.assert_equal(
            (head.name, vars(head.operation)), (wanted.name, vars(wanted.operation))
        )
    assert (again.labels, again.preprocessing) == (model.labels, model.preprocessing)
    assert network_of(again).distance_power == network_of(model).distance_power
    image = random_image(50, 70)
    found, wanted = (
        rows_of(Detector(x, device="reference", threshold=0.001)(image)) for x in (again, model)
    )
    assert len(wanted)
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("power", [None, 0.0, 0.6])
def test_every_kind_of_head_and_suppression_comes_back(path, power):
    model = toy_detector("letterbox").with_labels(map(str, range(CLASSES)))
    model = popcnn.Model(replace(network_of(model), distance_power=power))
    assert_same_detector(reloaded(model, path), model)


@pytest.mark.parametrize("int8", [False, True])
def test_a_trained_detector_comes_back(shared, path, int8):
    cfg, weights = darknet.trained_files(shared, "yoloface-500k-v2")
    model = popcnn.load(cfg, weights=weights, input_shape=(3, 64, 96))
    if int8:
        model = popcnn.quantize(model, Case(model).pixels(2), device="reference").model
    assert_same_detector(reloaded(model, path), model)


@pytest.mark.parametrize("grid", [(1, 1), (3, 7)])
@pytest.mark.parametrize("scale_xy", [1.05, 4 / 3, 0.0])
def test_any_scale_of_the_centres_comes_back(path, grid, scale_xy):
    b = popcnn.Builder()
    model = b.build(b.decode_boxes(b.input((7, *grid)), [(0.3, 0.4)], scale_xy=scale_xy))
    (head,) = network_of(reloaded(model, path)).heads
    assert head.operation.scale_xy == pytest.approx(scale_xy, rel=2e-7)


def assert_as_in_onnx_runtime(path, heads):
    model = popcnn.load(path)
    (x,) = Case(model).floats(2)
    for y, wanted in zip(model.compile("reference")(x), run_file(path, x), strict=True):
        assert_close(y, wanted, tolerance=1e-5)
    assert len(network_of(model).heads) == heads


@pytest.mark.parametrize(("constant", "heads"), [("anchors", 3), ("cells", 2)])
def test_edited_constants_count(path, constant, heads):
    model = toy_detector()
    write_onnx(network_of(model), path)
    change_constant(path, f"{network_of(model).heads[0].name}/{constant}", lambda x: 1.5 * x)
    assert_as_in_onnx_runtime(path, heads)


def test_edited_nodes_count(path):
    write_onnx(network_of(toy_detector()), path)
    with editing(path) as graph:
        next(node for node in graph.node if node.op_type == "Exp").op_type = "Abs"
        next(node for node in graph.node if node.op_type == "Softmax").attribute[0].i = 3
    assert_as_in_onnx_runtime(path, heads=1)


@pytest.mark.parametrize("text", ["far", "[1]", "1e999"])
def test_a_damaged_suppression_setting_is_an_error(path, text):
    write_onnx(network_of(toy_detector()), path)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"popcnn.distance_power": text})
    onnx.save(model, path)
    with pytest.raises(popcnn.ModelError, match=r"net\.onnx: .*distance"):
        popcnn.load(path)
