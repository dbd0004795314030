"""An exported model loads again with its answers, its fast kernels and its metadata."""

from collections import Counter

import numpy as np
import onnx
import pytest

import popcnn
from popcnn.formats.onnx.export import write_onnx
from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY, UINT8
from popcnn.runtime.model import network_of
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, Case, assert_close
from tests.support.exported import DECLARED, run_exported, write_onnx_text

CASES = HAND_MADE | EXACT_CASES | FLOAT_CASES
# Loading gives these the same answers by other products.
ON_OTHER_KERNELS = (
    "sums_past_16_bits",  # every channel's sign is constant
    "int8_convolutions",  # one tensor is read with three zero points
    "int8_sums_that_would_saturate_in_pairs",  # each filter is one value
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def reloaded(model, path):
    write_onnx(network_of(model), path)
    return popcnn.load(path)


def outputs_of(model, inputs):
    outputs = model.compile("reference")(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def low_bit_products(model):
    """How many products read bits, and how many read bytes."""
    graph = network_of(model).graph
    kinds = [
        graph.types[x.operands[0]].format for x in graph.nodes if isinstance(x.operation, ops.Conv)
    ]
    return Counter(kind for kind in kinds if kind in (BINARY, UINT8))


@pytest.mark.parametrize("name", CASES)
def test_answers_and_low_bit_products_survive(name, path):
    case = CASES[name]()
    again, inputs = reloaded(case.model, path), case.floats(2)
    for y, wanted in zip(outputs_of(again, inputs), outputs_of(case.model, inputs), strict=True):
        if name in FLOAT_CASES:
            assert_close(y, wanted, tolerance=5e-6)
        else:
            np.testing.assert_array_equal(y, wanted, strict=True)
    assert name in ON_OTHER_KERNELS or low_bit_products(again) >= low_bit_products(case.model)


@pytest.mark.parametrize("name", ["qonnx/TFC_1W1A.onnx", "bnn-pynq/cnvW1A1.onnx.gz"])
def test_a_qonnx_model_becomes_plain_onnx_and_stays_binary(shared, name, path):
    model = popcnn.load(shared / "data" / name)
    again, inputs = reloaded(model, path), Case(model).floats(2)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert low_bit_products(again) == low_bit_products(model)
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
