"""A few bytes of ONNX that ask for much."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import popcnn
from popcnn import ModelError, limits
from tests.formats.onnx.graphs import Sketch, imported


@pytest.fixture
def few_constants(monkeypatch):
    """So that reaching the limit takes a megabyte, not a gigabyte."""
    monkeypatch.setattr(
        limits, "ONNX_CONSTANTS", dataclasses.replace(limits.ONNX_CONSTANTS, most=2**20)
    )


def zeros(s, *shape):
    return s.ConstantOfShape(list(shape))


def repeated(step, x, times):
    for _ in range(times):
        x = step(x)
    return x


def refusal(write, length=4):
    s = Sketch(opset=20)
    x = s.input(1, length)
    with pytest.raises(ModelError, match=r"sketch.onnx: ") as error:
        imported(s.model(s.Add(x, s.ReduceSum(write(s, x), keepdims=0))))
    return str(error.value)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s, x: s.Cast(s.Range(0, 2**28, 1), to=1), "bytes of constants"),
        (lambda s, x: s.MatMul(zeros(s, 4096, 4096), zeros(s, 4096, 4096)), "steps to compute"),
        (
            lambda s, x: s.MaxPool(zeros(s, 1, 1, 9, 9), kernel_shape=[9999] * 2, pads=[9998] * 4),
            "steps to",
        ),
        (lambda s, x: s.Conv(zeros(s, 1, 1, 2000, 2000), zeros(s, 1, 1, 999, 999)), "steps to"),
        (
            lambda s, x: s.Conv(*[zeros(s, 1, 999, 1, 1)] * 2, pads=[999] * 4, strides=[999] * 2),
            "steps to",
        ),
        (lambda s, x: s.Einsum(*[zeros(s, 4096, 4096)] * 2, equation="ab,bc"), "steps to compute"),
        (lambda s, x: s.ConstantOfShape(np.int32([10**9])), "cannot be computed"),
        (lambda s, x: s.Add(zeros(s, 10**5, 1), zeros(s, 10**5), wrong=1), "268,435,456 values"),
        (lambda s, x: s.Resize(zeros(s, 1, 1, 2, 2), "", "", [1, 1, 10**5, 10**5]), "values"),
        (lambda s, x: s.Tile(zeros(s, 99, 99), [999, 999]), "values"),
        (lambda s, x: s.Gather(zeros(s, 1, 10**5), np.zeros(10**5, int)), "values"),
        (lambda s, x: s.Concat(*[zeros(s, 2**20)] * 999, axis=0), "values"),
        (lambda s, x: s.Pad(zeros(s, 1, 1), [10**5] * 4), "values"),
        (lambda s, x: s.Split(zeros(s, 4), num_outputs=10**12), "num_outputs"),
        (
            lambda s, x: s.MaxPool(zeros(s, 1, 1, 4), kernel_shape=[10**9], pads=[0, 10**9]),
            "needs a table",
        ),
        (lambda s, x: s.ImageDecoder(np.uint8([0])), "does not run these operators: ImageDecoder"),
    ],
)
def test_constants_that_take_long_or_much(write, message):
    assert message in refusal(write)


def test_constants_and_weights_count_together(few_constants):
    assert "bytes of constants" in refusal(lambda s, x: repeated(s.Neg, zeros(s, 2**16), 9))
    adding = lambda s, x: repeated(lambda y: s.Add(y, 1.0), x, 9)  # noqa: E731
    assert "bytes of constants" in refusal(adding, length=2**16)


def test_a_model_that_holds_more_may_compute_more(few_constants):
    s = Sketch()
    weights = repeated(s.Neg, s.normal(2**8, 2**8), 9)
    assert imported(s.model(s.MatMul(s.input(1, 2**8), weights))).output_shapes == ((2**8,),)


def test_dropout_masks_take_no_memory(few_constants):
    s = Sketch()
    assert imported(s.model(s.Relu(s.Dropout(s.input(1, 2**24))))).output_shapes == ((2**24,),)


def test_a_constant_for_each_of_many_values():
    assert "needs a table" in refusal(lambda s, x: s.Add(x, 1.0), length=2**28)


def test_a_block_longer_than_its_axis():
    s = Sketch(opset=21)
    row = s.DequantizeLinear(np.int8([[1, 2]]), np.float32([[3]]), axis=1, block_size=10**12)
    engine = imported(s.model(s.Add(s.input(1, 2), row))).compile("reference")
    assert engine(np.ones((1, 2))).tolist() == [[4, 7]]


def test_sparse_constants_are_counted_as_dense():
    s = Sketch()
    proto = s.model(s.Add(s.input(1, 1), "sparse"))
    parts = numpy_helper.from_array(np.ones(1), "sparse"), numpy_helper.from_array(np.int64([0]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**28]))
    with pytest.raises(ModelError, match="bytes of constants"):
        imported(proto)


@pytest.mark.parametrize("is_passed_in", [False, True])
def test_a_constant_in_a_function_that_is_called_many_times(is_passed_in):
    head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    values = f"[{','.join(['1.0'] * 10_000)}]"
    call = "own.F{} <c: floats = @c>".format
    bodies = "".join(
        f"{head} F{n} <c> (x) => (y) {{ t = {call(n + 1)} (x) y = {call(n + 1)} (t) }}"
        for n in range(14)
    )
    constant = f"Constant <value_floats: floats = {'@c' if is_passed_in else values}> ()"
    proto = parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18, "own": 1]> net (float[1, 1] x) => (float[1, N] y) '
        f"{{ y = own.F0 <c = {values}> (x) }} {bodies} "
        f"{head} F14 <c> (x) => (y) {{ k = {constant} y = Add(x, k) }}"
    )
    with pytest.raises(ModelError, match=r"functions inlined.*bytes unpacked"):
        imported(proto)


def test_nested_subgraphs(tmp_path):
    s = Sketch()
    proto = s.model(s.Relu(s.input(1, 2)))
    graph = proto.graph
    for _ in range(limits.NESTING.most):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        graph.name = "inner"
    onnx.save(proto, tmp_path / "net.onnx")
    with pytest.raises(ModelError, match=r"net.onnx: the graph 'inner' .* 24 levels"):
        popcnn.load(tmp_path / "net.onnx")
