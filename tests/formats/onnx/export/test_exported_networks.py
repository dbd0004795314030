"""Whole networks give the reference's answers in ONNX Runtime."""

import numpy as np
import pytest

import popcnn
from benchmarks import darknet
from popcnn.formats.onnx.export import to_onnx
from popcnn.formats.onnx.export.emitters import emit
from popcnn.graph.operations import OPERATIONS
from popcnn.runtime.model import network_of
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, Case, assert_close, xilinx_cnv
from tests.support.every_case import EVERY_CASE
from tests.support.exported import run_exported, with_every_layer_as_output
from tests.support.random_number_graphs import random_number_graph

# The hand-made cases, and every other random one.
EXACT = HAND_MADE | EXACT_CASES | dict(list(EVERY_CASE.items())[len(HAND_MADE) :: 2])


def assert_same_answers(case, tolerance=0, batch=2):
    """As it is, where the runtime fuses layers; then with every layer visible."""
    inputs = case.floats(batch)
    expected = case.model.compile("reference").trace(*inputs)
    for model in (case.model, with_every_layer_as_output(case.model)):
        for name, array in run_exported(model, inputs).items():
            if tolerance:
                assert_close(array, expected[name], name, tolerance)
            else:
                np.testing.assert_array_equal(array, expected[name], name, strict=True)


def test_every_operation_has_an_emitter():
    assert [kind for kind in OPERATIONS if emit.dispatch(kind) is emit.dispatch(object)] == []


@pytest.mark.parametrize("name", EXACT)
def test_bits_and_integers_are_exact(name):
    assert_same_answers(EXACT[name]())


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_floats_are_close(name):
    assert_same_answers(FLOAT_CASES[name](), 5e-6)


@pytest.mark.parametrize("seed", range(16))
def test_random_float_and_int8_graphs(seed):
    assert_same_answers(random_number_graph(seed), 0 if seed % 2 else 5e-5, batch=1 + seed % 3)


def test_a_trained_binary_network_gives_its_recorded_scores_from_a_byte_a_weight(shared, tmp_path):
    cnv = xilinx_cnv(shared, tmp_path)
    (scores,) = run_exported(cnv.model, [cnv.floats[:20]]).values()
    np.testing.assert_array_equal(scores, cnv.logits[:20])
    operations = [node.operation for node in network_of(cnv.model).graph.nodes]
    weights = sum(op.weights.size for op in operations if hasattr(op, "weights"))
    assert weights < to_onnx(network_of(cnv.model)).ByteSize() < 1.02 * weights


@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "yoloface-500k-v2"])
@pytest.mark.parametrize("int8", [False, True])
def test_trained_detectors(shared, name, int8):
    cfg, weights = darknet.trained_files(shared, name)
    model = popcnn.load(cfg, weights=weights, input_shape=(3, 64, 96))
    if int8:
        model = popcnn.quantize(model, Case(model).pixels(2), device="reference", max_noise=1).model
    inputs = Case(model, seed=1).floats(2)
    expected = model.compile("reference").trace(*inputs)
    for layer, boxes in run_exported(model, inputs).items():
        assert_close(boxes, expected[layer], layer, 1e-4)
