"""The onnx package's own tests of single operators, with their weights bound as constants."""

import functools
import re
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from popcnn.formats.onnx.file import opset_of
from popcnn.formats.onnx.operators import OPERATORS
from popcnn.formats.onnx.ragged import with_spare_entries
from popcnn.formats.onnx.walk import translate
from popcnn.runtime.model import model_from_onnx
from tests.formats.onnx.graphs import as_list

# These keep all their inputs as inputs, and are run a second time with the later ones bound.
_TAKES_VARIABLES = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Mean", "Min", "Max", "Where", "Concat"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "And", "Or", "Xor"),
    *("MatMul", "Gemm", "PRelu", "Clip", "InstanceNormalization", "LayerNormalization"),
    *("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"),
    *("Einsum", "GridSample", "MatMulInteger", "RNN", "GRU", "LSTM"),
}


@functools.cache
def supported_cases():
    """By name: each test whose one node is an operator that popcnn knows."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    known = set(OPERATORS)
    return {
        case.name: case
        for case in cases
        if "_expanded" not in case.name
        and [(node.domain, node.op_type) in known for node in case.model.graph.node] == [True]
    }


def operator_of(case):
    return case.model.graph.node[0].op_type


def arrays_of(values):
    return [
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in values
    ]


def variable_counts(case):
    count = len(case.model.graph.input)
    if re.match("test_mod_.*float(16|64)", case.name):  # slow, and the same graph as for float32
        return [1]
    if operator_of(case) in ("MaxUnpool", "NonMaxSuppression"):  # the later ones are settings
        return [2, 1]
    return [count, 1] if operator_of(case) in _TAKES_VARIABLES and count > 1 else [1]


def check_case(case, device, variables):
    """Runs the case with its first `variables` inputs given at run time."""
    ((inputs, expected),) = case.data_sets
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    for declared, array in zip(proto.graph.input[variables:], inputs[variables:], strict=True):
        proto.graph.initializer.append(numpy_helper.from_array(*arrays_of([array]), declared.name))
    if variables:
        engine = model_from_onnx(proto, name=case.name).compile(device, threads=1)
        results = as_list(engine(*arrays_of(inputs[:variables])))
    else:
        results = translate(proto.graph, {}, opset_of(proto))
    for result, wanted in zip(results, arrays_of(expected), strict=True):
        if variables and operator_of(case) in ("NonMaxSuppression", "NonZero"):
            wanted = with_spare_entries(wanted, result.shape)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(result, wanted, case.name, strict=True)
            continue
        # The cases' own absolute tolerance, 1e-7, is below the rounding of a float32 sum.
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        slack = case.atol + 2 * np.finfo(wanted.dtype if wanted.itemsize < 4 else "f").eps * largest
        np.testing.assert_allclose(result, wanted, case.rtol, slack, err_msg=case.name, strict=True)
