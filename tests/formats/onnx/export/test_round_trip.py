"""An exported model loads again with its answers, its fast kernels, its heads and its metadata.

An edited one loads as what its graph computes.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest

import popcnn
from benchmarks import darknet
from popcnn.formats.onnx.export import write_onnx
from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY
from popcnn.runtime.model import network_of
from popcnn.vision import Detector
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, Case, assert_close
from tests.support.detectors import CLASSES, random_image, rows_of, toy_detector
from tests.support.exported import (
    DECLARED,
    change_constant,
    editing,
    run_exported,
    run_file,
    write_onnx_text,
)

CASES = HAND_MADE | EXACT_CASES | FLOAT_CASES
# Loading gives these the same answers on other kernels.
ON_OTHER_KERNELS = (
    "sums_past_16_bits",  # every channel's sign is constant
    "int8_convolutions",  # one tensor is read with three zero points
    "int8_sums_that_would_saturate_in_pairs",  # each filter is one value
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def reloaded(model, path):
    write_onnx(network_of(model), path, exact=True)
    return popcnn.load(path)


def outputs_of(model, inputs):
    outputs = model.compile("reference")(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def low_bit_convolutions(model):
    """How many read binary values, and how many read unsigned ones."""
    graph = network_of(model).graph
    kinds = [
        graph.types[x.operands[0]].format for x in graph.nodes if isinstance(x.operation, ops.Conv)
    ]
    return Counter(kind == BINARY for kind in kinds if kind == BINARY or kind.is_unsigned)


@pytest.mark.parametrize("name", CASES)
def test_answers_and_low_bit_convolutions_survive(name, path):
    case = CASES[name]()
    again, inputs = reloaded(case.model, path), case.floats(2)
    for y, wanted in zip(outputs_of(again, inputs), outputs_of(case.model, inputs), strict=True):
        if name in FLOAT_CASES:
            assert_close(y, wanted, tolerance=5e-6)
        else:
            np.testing.assert_array_equal(y, wanted, strict=True)
    assert name in ON_OTHER_KERNELS or low_bit_convolutions(again) >= low_bit_convolutions(
        case.model
    )


@pytest.mark.parametrize("name", ["qonnx/TFC_1W1A.onnx", "bnn-pynq/cnvW1A1.onnx.gz"])
def test_a_qonnx_model_becomes_plain_onnx_and_stays_binary(shared, name, path):
    model = popcnn.load(shared / "data" / name)
    again, inputs = reloaded(model, path), Case(model).floats(2)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert low_bit_convolutions(again) == low_bit_convolutions(model)
    for outputs in (outputs_of(again, inputs), list(run_exported(model, inputs).values())):
        np.testing.assert_array_equal(outputs, outputs_of(model, inputs))


def test_labels_and_preprocessing_come_back(path):
    model = HAND_MADE["dense_on_pixels"]().model.with_labels(["größe", "a\nb"] * 5)
    model = model.with_preprocessing(mean=[1, 2, 3], scale=0.1, resize="letterbox", bgr=True)
    again = reloaded(model, path)
    assert (again.labels, again.preprocessing) == (model.labels, model.preprocessing)


@pytest.mark.parametrize(
    ("key", "text"),
    [("labels", "cat, dog"), ("labels", "7"), ("preprocessing", '{"mean": [1, 2]}')],
)
def test_damaged_metadata_is_an_error(path, key, text):
    write_onnx(network_of(HAND_MADE["dense_on_pixels"]().model), path)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {f"popcnn.{key}": text})
    onnx.save(model, path)
    with pytest.raises(popcnn.ModelError, match=r"net\.onnx: its metadata does not suit it"):
        popcnn.load(path)


@pytest.mark.parametrize("name", DECLARED)
def test_an_imported_model_keeps_its_declared_shapes_and_types(name, path):
    write_onnx_text(DECLARED[name], path)
    model = popcnn.load(path)
    x = np.random.default_rng(0).normal(size=(5, *model.input_shapes[0])) * 40
    x = np.abs(x).astype(np.uint8) if "bytes in" in name else x.astype(np.float32)
    (y,) = run_exported(model, [x]).values()
    np.testing.assert_array_equal(y, model.compile("reference")(x), strict=True)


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
        model = popcnn.quantize(model, Case(model).pixels(2), device="reference", max_noise=1).model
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
