"""Each operator beside LiteRT's reference kernel: floats to rounding, and bytes to one step."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest

import popcnn
from popcnn.formats.onnx.operators import OPERATORS
from popcnn.formats.tflite.operators import DOMAIN
from tests.support import tflite_files as files
from tests.support.tflite_cases import CASES, EVERY_FORM, PAIRS, content_of
from tests.support.tflite_files import OpResolverType


def results(content, inputs, tmp_path, device="reference"):
    (path := tmp_path / "net.tflite").write_bytes(content)
    found = popcnn.load(path).compile(device, 1)(*inputs)
    return found if isinstance(found, tuple) else (found,)


def assert_agree(found, wanted, steps=1):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        tolerance = steps if theirs.itemsize == 1 else 1e-5
        np.testing.assert_allclose(ours.astype(float), theirs, 1e-5, tolerance)


@pytest.mark.parametrize(("form", "case"), PAIRS)
def test_an_operator_agrees_with_litert(case, form, tmp_path):
    content = content_of(case, form)
    inputs = files.random_inputs(content, seed=1)
    assert_agree(results(content, inputs, tmp_path), files.run_litert(content, inputs))


def test_every_operator_has_a_case():
    names = {
        code: name for name, code in vars(files.schema.BuiltinOperator).items() if name.isupper()
    }
    models = (files.unpacked(content_of(case, "float32")) for case in CASES)
    tested = {names[code.builtinCode] for model in models for code in model.operatorCodes}
    builtin = {kind for domain, kind in OPERATORS if domain == DOMAIN and kind.isupper()}
    assert builtin - tested == {"QUANTIZE", "DEQUANTIZE"}  # which every quantised file has


def test_the_docs_list_every_operator():
    page = (Path(__file__).parents[3] / "docs/tflite.md").read_text()
    listed = set(re.findall(r"`(\w+)`", page[page.index("| Kind |") :]))
    assert listed == {kind for domain, kind in OPERATORS if domain == DOMAIN}


@pytest.mark.parametrize("form", ["int8", "uint8"])
@pytest.mark.parametrize("case", ["mean pool", "mean pool, padded"])
def test_a_mean_pool_rounds_its_ties_as_litert_does(case, form, tmp_path):
    content = content_of(case, form)
    inputs = files.random_inputs(content)
    assert_agree(results(content, inputs, tmp_path), files.run_litert(content, inputs), steps=0)


@pytest.mark.parametrize("case", EVERY_FORM)
def test_dynamic_range_weights_meet_unrounded_inputs(case, tmp_path):
    """LiteRT rounds each input to 8 bits, so the two differ by that noise."""
    content = content_of(case, "dynamic")
    (x,) = files.random_inputs(content)
    (found,), (wanted,) = results(content, [x], tmp_path), files.run_litert(content, [x])
    np.testing.assert_allclose(found, wanted, atol=0.02 * np.abs(wanted).max())


def test_mediapipes_transposed_convolution_is_the_builtin_one(tmp_path):
    builtin = files.unpacked(content_of("transposed, same", "float32"))
    (operator,), (code,) = builtin.subgraphs[0].operators, builtin.operatorCodes
    inputs = files.random_inputs(content := files.packed(builtin))
    _, filters, x, bias = operator.inputs
    operator.inputs, operator.customOptions = [x, filters, bias], list(struct.pack("<3i", 1, 2, 2))
    code.builtinCode = code.deprecatedBuiltinCode = files.schema.BuiltinOperator.CUSTOM
    code.customCode = "Convolution2DTransposeBias"
    assert_agree(
        results(files.packed(builtin), inputs, tmp_path), files.run_litert(content, inputs)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_detections": 2},
        {"max_detections": 25, "num_classes": 4},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2},
    ],
)
def test_ssds_last_operator_gives_literts_boxes(settings, tmp_path):
    content = files.detector(**settings)
    inputs = files.random_inputs(content)
    *wanted, count = files.run_litert(
        content, inputs, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    assert count >= 2
    for rows in wanted:
        rows[:, int(count[0]) :] = 0  # LiteRT leaves them as they were
    assert_agree(results(content, inputs, tmp_path), [*wanted, count])


@pytest.mark.parametrize(
    "case",
    ["reshape", "transpose", "max pool", "mean", "split", "tile", "pad", "conv, dilated by phases"],
)
def test_the_cpu_runs_any_first_layer_on_the_callers_bytes(case, tmp_path):
    content = content_of(case, "int8")
    inputs = files.random_inputs(content)
    assert_agree(results(content, inputs, tmp_path, "cpu"), results(content, inputs, tmp_path), 0)
