"""Every test of the onnx package for an operator that popcnn knows passes, or is listed here."""

import collections
import contextlib
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from popcnn import PopcnnError
from popcnn.formats.onnx.operators import OPERATORS
from tests.formats.onnx.node_cases import (
    arrays_of,
    check_case,
    operator_of,
    supported_cases,
    variable_counts,
)

ROOT = Path(__file__).parents[3]
_CPU_SHARE = int(os.environ.get("POPCNN_NODE_TEST_SHARE", "16"))
_WRONG_ANSWER = "expects what ONNX Runtime does not compute"
_BY_NAME = {
    "training mode": r"test_batchnorm_.*training_mode|test_training_dropout(_default)?(_mask)?",
    "no input": r"test_constant",
    # It counts what ceil_mode adds as padding.
    _WRONG_ANSWER: r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
}
_ON_THE_GPU = """
    add_bcast argmax_keepdims_random_select_last_index averagepool_2d_ceil averagepool_3d_default
    batchnorm_epsilon cast_DOUBLE_to_FLOAT concat_3d_axis_2 constant_pad conv_with_autopad_same
    convtranspose_3d convtranspose_pads depthtospace_crd_mode_example div_bcast elu erf
    expand_dim_changed gather_2d_indices gelu_tanh_2 gemm_all_attributes greater_equal_bcast
    group_normalization_example hardswish instancenorm_epsilon layer_normalization_3d_axis1_epsilon
    logsoftmax_axis_1 lrn matmul_4d maxpool_2d_dilations mod_mixed_sign_int32 pow_bcast_array
    prelu_broadcast reduce_l2_keep_dims_random reduce_prod_keepdims_random
    resize_downsample_sizes_cubic_antialias resize_upsample_scales_nearest slice_neg_steps
    softmax_axis_0 tile top_k_smallest where_example xor_bcast4v3d
""".split()  # noqa: SIM905


def why_left_out(case):
    ends = [*case.model.graph.input, *case.model.graph.output]
    if not all(end.type.HasField("tensor_type") for end in ends):
        return "sequences and optionals"
    types = {onnx.TensorProto.DataType.Name(end.type.tensor_type.elem_type) for end in ends}
    if not all(re.fullmatch("FLOAT|FLOAT16|DOUBLE|BOOL|U?INT(8|16|32|64)", t) for t in types):
        return "types that NumPy lacks, and strings"
    ((inputs, outputs),) = case.data_sets
    if not all(np.size(array) for array in arrays_of([*inputs[:1], *outputs])):
        return "empty inputs or outputs"
    return next((why for why, names in _BY_NAME.items() if re.fullmatch(names, case.name)), None)


def kept_cases():
    return [case for case in supported_cases().values() if not why_left_out(case)]


def assert_all_pass(cases, device, counts_of=variable_counts):
    failures = {}
    for case in cases:
        try:
            for count in counts_of(case):
                check_case(case, device, count)
        except (AssertionError, PopcnnError) as error:
            failures[case.name] = str(error)
    assert cases
    assert not failures


def test_all_pass_on_the_reference():
    assert_all_pass(kept_cases(), "reference")


def test_all_pass_on_constants():
    assert_all_pass(kept_cases(), None, lambda case: [0])


def test_a_share_passes_on_the_cpu():
    assert_all_pass(kept_cases()[::_CPU_SHARE], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(4))  # each case compiles, so workers share them out
def test_varied_ones_pass_on_the_gpu(share):
    assert_all_pass([supported_cases()[f"test_{name}"] for name in _ON_THE_GPU][share::4], "cuda")


def test_the_gpus_cases_exist():
    assert {f"test_{name}" for name in _ON_THE_GPU} <= {case.name for case in kept_cases()}


def test_those_left_out_are_refused_and_never_answered_wrongly():
    for case in supported_cases().values():
        if why_left_out(case) not in (None, _WRONG_ANSWER):
            with contextlib.suppress(PopcnnError):
                check_case(case, "reference", 1)


def test_the_docs_name_every_operator():
    text = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    plain = {op_type for domain, op_type in OPERATORS if not domain}
    assert plain <= set(re.findall(r"`(\w+)`", text))
    assert plain - {"Constant"} <= set(map(operator_of, kept_cases()))


def test_the_docs_give_the_counts():
    text = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    (version,) = re.findall(r"tests\s+in\s+onnx\s+(\d+\.\d+)", text)
    if not onnx.__version__.startswith(f"{version}."):
        pytest.skip(f"the counts are for onnx {version}, and other versions have other tests")
    assert f"{len(kept_cases())} of {len(supported_cases())}" in text
    for why, count in collections.Counter(map(why_left_out, supported_cases().values())).items():
        assert why is None or f"| {count} | {why}".lower() in text.lower()
