import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import popcnn
from tests.support.exported import DECLARED, write_onnx_text

SIGNS = """
net (float[{batch}, 4] x) => (float[{batch}, 4] y)
<float shift = {{{shift}}}, float level = {{1.5}}, float up = {{1}}, float down = {{-1}},
 float[4] gains = {{1, 2, 3, 4}}> {{
    shifted = Add(x, shift)
    reached = GreaterOrEqual(shifted, level)
    signs = Where(reached, up, down)
    y = Mul(signs, gains)
}}"""
QUANTIZED = """
net (float[1, 200] x) => (float[1, 200] y) <float step = {0.25}, int8 zero = {3}> {
    bytes = QuantizeLinear(x, step, zero)
    steps = DequantizeLinear(bytes, step, zero)
    y = Identity(steps)
}"""
NCHW = "net (float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Relu(x) }"
NHWC = """net (float[N, H, W, 3] x) => (float[N, 3, H, W] y) {
    turned = Transpose<perm = [0, 3, 1, 2]>(x)
    y = Relu(turned)
}"""


@pytest.fixture
def check(popcnn_command):
    def run(*arguments, model="net.onnx"):
        return popcnn_command("check", model, *arguments, "--against-source", "--device=reference")

    return run


@pytest.fixture
def spoil(monkeypatch):
    """Adds an error to the engine's one output."""
    call = popcnn.Engine.__call__

    def by(error):
        monkeypatch.setattr(popcnn.Engine, "__call__", lambda *given: call(*given) + error)

    return by


@pytest.mark.parametrize(
    ("name", "source", "step"),
    [
        ("onnx/mnist-8", "ONNX Runtime", None),
        ("onnx/mnist-8.int8-qdq", "ONNX Runtime", pytest.approx(0.25, abs=0.02)),
        ("onnx/mnist-8.int8-qlinear", "ONNX Runtime", pytest.approx(0.25, abs=0.02)),
        ("qonnx/TFC_1W1A", "the QONNX executor", None),
    ],
)
def test_trained_models_agree_with_their_sources(check, shared, name, source, step):
    result = check("--batch=2", "--json", model=shared / f"data/{name}.onnx")
    report = json.loads(result.out)
    assert (result.status, report["source"], report["same_labels"]) == (0, source, 2)
    assert report["outputs"][0]["step"] == step


def test_an_input_annotated_as_bytes_gets_bytes_of_every_size(check, shared, inputs_seen):
    result = check("--batch=2", model=shared / "data/qonnx/finn_tfc_w1a1.onnx")
    assert (result.status, ": equal" in result.out) == (0, True)
    assert set(np.unique(inputs_seen)) <= set(range(256))
    assert len(np.unique(inputs_seen)) > 200


def test_the_sources_sigmoid_of_very_negative_values_is_no_difference(check):
    write_onnx_text("net (float[1, 50] x) => (float[1, 50] y) { y = Sigmoid(x) }")
    np.save("x.npy", np.linspace(-20, -10, 50, dtype=np.float32))
    result = check("x.npy")
    assert (result.status, "5e-07 is allowed" in result.out) == (0, True)


@pytest.mark.parametrize("batch", ["N", 1, 3])
def test_any_number_of_inputs_suits_a_fixed_batch(check, batch):
    write_onnx_text(SIGNS.format(batch=batch, shift=0.5))
    result = check("--batch=5")
    assert result.status == 0
    assert "agrees with ONNX Runtime on 5 input(s)\nOutput 'y': equal" in result.out
    assert "The label is the same for 5 of 5" in result.out


@pytest.mark.parametrize(("text", "shape"), [(NCHW, "3,5,6"), (NHWC, "5,6,3")])
def test_images_reach_the_source_as_the_floats_that_it_takes(check, text, shape):
    write_onnx_text(text)
    pixels = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    Image.fromarray(pixels).save("photo.png")
    flags = (f"--input-shape={shape}", "--mean=10,100,200", "--bgr", "--resize=crop")
    result = check("photo.png", *flags)
    assert (result.status, "on 1 input(s)\nOutput 'y': equal" in result.out) == (0, True)


@pytest.mark.parametrize(
    ("shift", "layer", "words"),
    [(0.49999, "y", "within 1e-05 of their thresholds"), (0.25, "shifted", "by up to 0.25")],
)
def test_it_names_the_first_layer_that_differs(check, monkeypatch, shift, layer, words):
    write_onnx_text(SIGNS.format(batch=2, shift=0.5))
    write_onnx_text(SIGNS.format(batch=2, shift=shift), "misread.onnx")
    monkeypatch.setattr("popcnn.load", lambda *_, load=popcnn.load, **__: load("misread.onnx"))
    np.save("x.npy", np.float32([[3, 0, 0, 0], [3, 0, 0, 0], [3, 0, 0, 1]]))
    result = check("x.npy")
    assert result.status == 1
    assert "differs from ONNX Runtime on 3 input(s)" in result.out
    assert "the largest error is 8 in values of up to 4" in result.out
    assert "The label is the same for 2 of 3" in result.out
    assert f"first layer that differs is {layer!r}" in result.out
    assert words in result.out


@pytest.mark.parametrize(("error", "status"), [(3e-4, 0), (5e-4, 1), (np.nan, 1)])
def test_floats_may_differ_by_a_share_of_the_largest(check, spoil, error, status):
    write_onnx_text(SIGNS.format(batch=1, shift=0.5))
    spoil(np.float32(error))
    result = check("--json")
    assert (result.status, json.loads(result.out)["agrees"]) == (status, not status)


@pytest.mark.parametrize(("steps", "count", "status"), [(1, 200, 0), (2, 2, 0), (2, 3, 1)])
def test_a_quantized_output_may_be_a_step_off_and_rarely_more(check, spoil, steps, count, status):
    write_onnx_text(QUANTIZED)
    spoil(np.float32(0.25 * steps) * (np.arange(200) < count))
    result = check()
    assert (result.status, "more than one step of 0.25" in result.out) == (status, True)
    assert "first layer" not in result.out


@pytest.mark.parametrize(
    ("package", "name"), [("onnxruntime", "onnx/mnist-8"), ("qonnx", "qonnx/TFC_1W1A")]
)
def test_a_missing_runtime_is_named_with_its_remedy(check, shared, monkeypatch, package, name):
    monkeypatch.setitem(sys.modules, package, None)
    result = check(model=shared / f"data/{name}.onnx")
    assert result.status == 1
    assert package in result.err
    assert "check extra with: pip install" in result.err


def test_a_file_that_its_runtime_refuses_is_one_clear_error(check):
    write_onnx_text(SIGNS.format(batch=1, shift=0.5))
    model = onnx.load("net.onnx")
    model.ir_version = 999
    onnx.save(model, "net.onnx")
    result = check()
    assert result.status == 1
    assert result.err.startswith("error: ONNX Runtime cannot run net.onnx: ")
    assert result.err.count("\n") == 1


def test_only_an_onnx_model_has_a_source(check):
    Path("net.popcnn").touch()
    result = check(model="net.popcnn")
    assert (result.status, "net.popcnn is not an ONNX model" in result.err) == (1, True)


@pytest.mark.parametrize("name", DECLARED)
def test_declared_shapes_and_types(check, popcnn_command, name):
    write_onnx_text(DECLARED[name])
    result = check()
    assert (result.status, "Output 'y': equal" in result.out) == (0, True)
    assert popcnn_command("check", "net.onnx", "--device=reference").status == 0


def test_a_layer_with_its_axes_in_another_order_is_no_difference(check, spoil):
    write_onnx_text("""net (float[1, 3, 3, 3] x) => (float[1, 3, 3, 3] y) {
        turned = Transpose<perm = [0, 3, 1, 2]>(x)
        curved = Tanh(turned)
        y = Softmax(curved)
    }""")
    spoil(np.float32(1))
    report = json.loads(check("--json").out)
    assert (report["agrees"], report["difference"]) == (False, None)


def write_cancelling_network():
    """Like YOLOX on nearly black input: a faint signal on large activations, which then cancel."""
    write_onnx_text("""net (float[1, 3, 16, 16] x) => (float[1, 8, 14, 14] y) {
        sums = Conv(x, first, offsets)
        gates = Sigmoid(sums)
        features = Mul(sums, gates)
        y = Conv(features, second, centring)
    }""")
    random, model = np.random.default_rng(0), onnx.load("net.onnx")
    offsets, second = random.uniform(20, 40, 32), random.normal(size=(8, 32, 1, 1))
    constants = {
        "first": random.normal(size=(32, 3, 3, 3)) / 2000,
        "offsets": offsets,
        "second": second,
        "centring": -second[:, :, 0, 0] @ offsets,
    }
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, "net.onnx")


def test_rounding_that_the_network_amplifies_is_no_difference(check):
    write_cancelling_network()
    report = json.loads(check("--json").out)
    (output,) = report["outputs"]
    assert output["largest_error"] > 2 * report["tolerance"] * output["largest_value"]
    result = check()
    assert (result.status, "the last bits of the weights move it" in result.out) == (0, True)


def test_a_fault_in_a_network_that_amplifies_rounding_is_a_difference(check, monkeypatch):
    write_cancelling_network()
    call = popcnn.Engine.__call__
    monkeypatch.setattr(popcnn.Engine, "__call__", lambda *x: call(*x) * np.float32(1.008))
    assert check().status == 1


def test_a_sign_that_rounding_flips_excuses_no_fault(check, spoil):
    write_onnx_text("""net (float[1, 2] x) => (float[1, 1] y)
    <float[2, 1] weights = {0.1, -0.1}, float half = {0.5}> {
        sums = MatMul(x, weights)
        signs = Sign(sums)
        y = Add(signs, half)
    }""")
    np.save("x.npy", np.ones((1, 2), np.float32))
    spoil(np.float32(1e-3))
    assert check("x.npy").status == 1


@pytest.fixture
def inputs_seen(monkeypatch):
    seen, call = [], popcnn.Engine.__call__
    monkeypatch.setattr(popcnn.Engine, "__call__", lambda *x: seen.append(x[1]) or call(*x))
    return seen


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        ("BIPOLAR", [-1, 1]),
        ("BINARY", [0, 1]),
        ("TERNARY", [-1, 0, 1]),
        ("INT1", [-1, 0]),
        ("UINT2", [0, 1, 2, 3]),
        ("FIXED<2,1>", [-1, -0.5, 0, 0.5]),
    ],
)
def test_an_annotated_input_gets_the_values_of_its_type(check, inputs_seen, annotation, values):
    write_onnx_text("""net (float[1, 64] x) => (float[1, 64] y) <float scale = {2}> {
        y = qonnx.custom_op.general.BipolarQuant(x, scale)
    }""")
    model = onnx.load("net.onnx")
    model.opset_import.append(helper.make_opsetid("qonnx.custom_op.general", 1))
    note = model.graph.quantization_annotation.add(tensor_name="x")
    note.quant_parameter_tensor_names.add(key="finn_datatype", value=annotation)
    onnx.save(model, "net.onnx")
    np.save("x.npy", np.linspace(-5, 5, 64, dtype=np.float32))
    assert (check().status, check("x.npy").status) == (0, 0)
    assert [np.unique(x).tolist() for x in inputs_seen] == [values, values]


COMMANDS = [("check", "--against-source"), ("check",), ("bench",)]


@pytest.mark.usefixtures("one_timed_call")
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("gain", ["float", "int64", "bool", "float[1]", "double[3]", "uint8[2, 1]"])
def test_an_input_of_any_rank_and_type(popcnn_command, command, batch, gain):
    write_onnx_text(f"""net (float[2, 3] x, {gain} gain) => (float[2, 3] y) {{
        factor = Cast<to = 1>(gain)
        y = Mul(x, factor)
    }}""")
    result = popcnn_command(*command, "net.onnx", "--device=reference", f"--batch={batch}")
    assert (result.status, result.err) == (0, "")


@pytest.mark.usefixtures("one_timed_call")
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("bool", 0, 1), ("uint8", 0, 255), ("int64", -128, 127)]
)
def test_a_typed_input_gets_the_values_of_its_type(
    popcnn_command, inputs_seen, command, dtype, low, high
):
    write_onnx_text(f"net ({dtype}[N, 4000] x) => (float[N, 4000] y) {{ y = Cast<to = 1>(x) }}")
    assert popcnn_command(*command, "net.onnx", "--device=reference").status == 0
    assert np.unique(inputs_seen).tolist() == list(range(low, high + 1))


def test_a_difference_is_traced_in_a_model_with_a_scalar_input(check, monkeypatch):
    text = "net (float[1, 4] x, float gain) => (float[1, 4] y) {{ y = {}(x, gain) }}"
    write_onnx_text(text.format("Mul"))
    write_onnx_text(text.format("Add"), "misread.onnx")
    monkeypatch.setattr("popcnn.load", lambda *_, load=popcnn.load, **__: load("misread.onnx"))
    result = check()
    assert (result.status, "first layer that differs is 'y'" in result.out) == (1, True)


def test_an_output_of_a_length_that_depends_on_the_data(check):
    write_onnx_text("net (float[1, 9] x) => (int64[2, n] y) { r = Relu(x)\n y = NonZero(r) }")
    assert "agrees with ONNX Runtime" in check().out
