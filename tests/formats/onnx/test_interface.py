"""Batches, sizes and types: a model takes and gives what it declares."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import popcnn
from popcnn import InputError, ModelError
from popcnn.cli import app
from tests.formats.onnx.graphs import Sketch, assert_as_runtime, imported, runtime_outputs
from tests.support import assert_close


def classifier(batch, flat_batch, height=6, width=6):
    s = Sketch()
    x = s.GlobalMaxPool(s.Conv(s.input(batch, 2, height, width), s.normal(5, 2, 3, 3)))
    return s.model(s.Gemm(s.Reshape(x, [flat_batch, 5]), s.normal(5, 3), s.normal(3)))


def images(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("batch", "flat_batch"), [("N", -1), (1, 1), (4, 4), (None, 0), ("N", 1)])
def test_any_batch_size_runs(batch, flat_batch):
    model, x = imported(classifier(batch, flat_batch)), images(5, 2, 6, 6)
    assert (model.input_shapes, model.output_shapes) == (((2, 6, 6),), ((3,),))
    (expected,) = runtime_outputs(classifier("N", -1), x)
    assert_close(model.compile("reference")(x), expected)
    assert model.compile("reference")(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("declared", [("H", "W"), (6, 6)])
def test_input_shape_sets_symbolic_or_other_sizes(declared):
    model, x = imported(classifier(1, 1, *declared), input_shape=(2, 9, 4)), images(1, 2, 9, 4)
    assert_close(model.compile("reference")(x), *runtime_outputs(classifier(1, 1, 9, 4), x))


def test_later_inputs_share_the_first_ones_symbols():
    s = Sketch()
    proto = s.model(s.Add(s.input("N", 3, "W"), s.input("N", 1, "W")))
    assert_as_runtime(proto, images(2, 3, 5), images(2, 1, 5), input_shape=(3, 5))


def test_inputs_take_shapes_by_name(tmp_path):
    s, path = Sketch(), tmp_path / "net.onnx"
    total = s.Add(s.input("N", 3, "W"), s.input("N", 1, "W"))
    onnx.save(s.model(s.Concat(total, s.input("N", 3, "L"), axis=2)), path)
    for length in (2, 4):  # each is cached apart
        model = popcnn.load(path, input_shape={"x2": [3, length], "x1": np.array([1, 5])})
        assert model.input_shapes == ((3, 5), (1, 5), (3, length))
    with pytest.raises(ModelError, match=r"input 'x2'.*--input-shape x2=C,H,W"):
        popcnn.load(path, input_shape=(3, 5))
    with pytest.raises(ModelError, match="given for 'y', but its inputs are 'x0', 'x1', 'x2'"):
        popcnn.load(path, input_shape={"y": (3, 5)})

    saved = str(tmp_path / "net.popcnn")
    convert = ["convert", str(path), saved, "--input-shape=x0=3,6", "--input-shape"]
    assert CliRunner().invoke(app, [*convert, "3,1"]).exit_code == 2
    assert CliRunner().invoke(app, [*convert, "x2=3x1"]).exit_code == 0
    assert popcnn.load(saved).input_shapes == ((3, 6), (1, 6), (3, 1))
    with pytest.raises(ModelError, match="takes one input shape, with no name"):
        popcnn.load(saved, input_shape={"x0": (3, 6)})


def test_unknown_and_unsuitable_sizes_are_explained():
    with pytest.raises(ModelError, match=r"sketch.onnx: input 'x0'.*\(N, 2, H, 6\).*--input-shape"):
        imported(classifier("N", -1, "H"))
    with pytest.raises(
        ModelError, match=r"3 positive lengths, without the batch; not \(1, 2, 6, 6"
    ):
        imported(classifier("N", -1), input_shape=(1, 2, 6, 6))
    with pytest.raises(ModelError, match=r"node \"conv0'\" \(Conv\): its filters take 2 channels"):
        imported(classifier("N", -1), input_shape=(3, 6, 6))


def test_an_odd_size_gives_both_shapes_of_a_concatenation():
    s = Sketch()
    x = s.input(1, 2, "H", "W")
    small = s.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    proto = s.model(s.Concat(s.Resize(small, "", np.float32([1, 1, 2, 2])), x, axis=1))
    with pytest.raises(ModelError, match=r"\(1, 2, 4, 6\) and \(1, 2, 5, 6\)"):
        imported(proto, input_shape=(2, 5, 6))


ACROSS_IMAGES = {
    "mean": lambda s, x: s.Sub(x, s.ReduceMean(x, [0])),
    "softmax": lambda s, x: s.Softmax(x, axis=0),
    "reversal": lambda s, x: s.Slice(x, [-1], [-99], [0], [-1]),
    "transpose": lambda s, x: s.Transpose(x),
    "a constant for each": lambda s, x: s.Add(x, s.normal(4, 1)),
    "products of pairs": lambda s, x: s.MatMul(x, s.Transpose(x)),
    "pairs as one": lambda s, x: s.MatMul(s.Reshape(x, [2, 6]), s.normal(6, 2)),
    "a scalar": lambda s, x: s.ReduceMax(x, keepdims=0),
    "twice over": lambda s, x: s.Concat(x, x, axis=0),
}


@pytest.mark.parametrize("name", ACROSS_IMAGES)
def test_a_first_axis_that_is_no_batch_keeps_its_length(name):
    s = Sketch()
    proto, x = s.model(ACROSS_IMAGES[name](s, s.input(4, 3))), images(2, 4, 3)
    engine = assert_as_runtime(proto, x[0]).compile("reference")
    assert_close(engine(x), np.stack([engine(x[0]), engine(x[1])]))
    with pytest.raises(InputError, match=r"first axis is not a batch.*\(4, 3\).*\(5, 3\)"):
        engine(images(5, 3))


@pytest.mark.parametrize(
    "write", [ACROSS_IMAGES["softmax"], lambda s, x: s.Div(x, s.Cast(s.Shape(x, end=1), to=1))]
)
def test_a_symbolic_axis_that_is_no_batch_is_never_run_as_one(write):
    s = Sketch()
    with pytest.warns(UserWarning, match=r"(softmax0|div2).*works across the first axis"):
        engine = imported(s.model(write(s, s.input("N", 3)))).compile("reference")
    with pytest.raises(InputError, match="first axis is not a batch"):
        engine(images(2, 3))


def with_rows_and_integers():
    s = Sketch()
    x = s.Cast(s.input("N", 2, 3, dtype=np.uint8), to=onnx.TensorProto.FLOAT)
    return s.model(s.Reshape(x, [-1, 3]), s.ArgMax(x, axis=2), s.Greater(x, 99.0))


BYTES = np.random.default_rng(0).integers(0, 256, (4, 2, 3), np.uint8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_declared_types_and_shapes_survive_the_model_file(device, tmp_path):
    imported(with_rows_and_integers()).save(tmp_path / "net.popcnn")
    engine = popcnn.load(tmp_path / "net.popcnn").compile(device)
    expected = runtime_outputs(with_rows_and_integers(), BYTES)
    out = tuple(np.zeros_like(array) for array in expected)
    floats = BYTES.astype(np.float32)  # which take the engine's short way, after a first call
    for outputs in (engine(BYTES), engine(floats), engine(BYTES, out=out), out):
        for output, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(output, wanted, strict=True)
    with pytest.raises(InputError, match=r"out must be float32 of shape \(8, 3\)"):
        engine(BYTES, out=out[::-1])


@pytest.mark.gpu
def test_gpu_arrays_take_the_declared_shapes_and_the_kernels_types():
    torch = pytest.importorskip("torch")
    engine = imported(with_rows_and_integers()).compile("cuda")
    outputs = engine(torch.from_numpy(BYTES).float().cuda())
    assert [y.dtype for y in outputs] == [torch.float32, torch.int32, torch.int32]
    for output, expected in zip(outputs, engine(BYTES), strict=True):
        np.testing.assert_array_equal(output.cpu().numpy(), expected)


def test_the_command_gives_each_image_its_rows(tmp_path):
    onnx.save(with_rows_and_integers(), tmp_path / "net.onnx")
    np.save(tmp_path / "many.npy", BYTES)
    np.save(tmp_path / "one.npy", BYTES[0])
    files = [str(tmp_path / name) for name in ("net.onnx", "many.npy", "one.npy")]
    flags = ["--json", "--device", "reference", "--input-shape", "2,3"]
    result = CliRunner().invoke(app, ["run", *files, *flags])
    rows = [json.loads(line)["outputs"][0] for line in result.stdout.splitlines()]
    assert rows == [*BYTES.tolist(), BYTES[0].tolist()]


def test_layers_have_their_tensors_names():
    s = Sketch()
    x = s.Elu(s.Conv(s.input(1, 2, 3, 3), s.normal(2, 2, 1, 1)))
    trace = imported(s.model(s.Transpose(x, perm=[0, 2, 3, 1]))).compile("reference").trace
    layers = trace(images(1, 2, 3, 3))
    assert {name.partition(".")[0] for name in layers} == {"conv0", "elu1", "transpose2"}
    np.testing.assert_array_equal(layers["elu1"].transpose(0, 2, 3, 1), layers["transpose2"])


def test_zero_sign_reaches_the_signs_and_is_only_for_onnx(tmp_path):
    s = Sketch()
    onnx.save(s.model(s.MatMul(s.Sign(s.input("N", 3)), np.ones((3, 1), "f"))), tmp_path / "a.onnx")
    np.save(tmp_path / "x.npy", np.zeros(3))
    for flag, total in (("+1", 3), ("-1", -3)):
        words = ["run", str(tmp_path / "a.onnx"), str(tmp_path / "x.npy"), "--zero-sign", flag]
        result = CliRunner().invoke(app, [*words, "--json", "--device", "reference"])
        assert json.loads(result.stdout)["outputs"] == [[total]]
    popcnn.load(tmp_path / "a.onnx", zero_sign=1).save(tmp_path / "a.popcnn")
    with pytest.raises(ModelError, match="A zero sign is for ONNX"):
        popcnn.load(tmp_path / "a.popcnn", zero_sign=1)
