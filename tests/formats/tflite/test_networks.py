"""Whole files: their arrays, their stages, their images, and their faults."""

import json
import struct
import zipfile

import numpy as np
import onnxruntime
import pytest

import popcnn
from popcnn import limits
from popcnn.formats.onnx.export import to_onnx
from popcnn.graph.tensor import FLOAT32
from popcnn.runtime.model import network_of
from popcnn.vision import Classifier, Detector
from tests.support import tflite_files as files
from tests.support.tflite_files import OpResolverType, Sketch, schema


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (path := tmp_path / "net.TFLite").write_bytes(content)
        return popcnn.load(path, **options)

    return load


def batch_and_answers(content, kernels=OpResolverType.AUTO):
    images = [files.random_inputs(content, seed) for seed in range(5)]
    answers = [files.run_litert(content, x, kernels)[0] for x in images]
    return np.concatenate([x for (x,) in images]), np.concatenate(answers)


@pytest.mark.parametrize("form", ["float16", "dynamic", "int8", "uint8"])
def test_a_classifier_takes_and_gives_what_litert_does(form, load):
    x, wanted = batch_and_answers(content := files.classifier(form))
    found = load(content).compile("cpu", 1)(x)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    tolerance = {"float16": 1e-5, "dynamic": 0.01}.get(form, 1)
    np.testing.assert_allclose(found.astype(float), wanted, atol=tolerance)


@pytest.mark.parametrize("form", ["int8", "uint8"])
def test_vectors_of_bytes_give_the_same_on_every_path(form, load, tmp_path):
    x, wanted = batch_and_answers(content := files.autoencoder(form))
    load(content).save(tmp_path / "net.popcnn")
    model = popcnn.load(tmp_path / "net.popcnn")
    engine, (port,) = model.compile("cpu", 1), network_of(model).interface.inputs
    floats = (x.astype(np.float32) - port.zero) * np.float32(port.scale)
    for found in (
        engine(x),
        engine(np.asfortranarray(x)),
        engine(floats),
        model.compile("reference")(x),
    ):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("form", ["int8", "uint8"])
def test_only_the_input_and_the_softmax_are_floats(form, load):
    graph = network_of(load(files.classifier(form)).with_preprocessing()).graph
    floats = [
        type(x.operation).__name__ for x in graph.nodes if graph.types[x.name].format == FLOAT32
    ]
    assert floats == ["Normalize", "Softmax", "Normalize"]


def test_dynamic_range_weights_stay_int8(load):
    graph = network_of(load(files.classifier("dynamic"))).graph
    weights = [x.operation.weights for x in graph.nodes if hasattr(x.operation, "weights")]
    assert {x.format.name for x in weights if hasattr(x, "format")} == {"int8"}


def test_pixels_are_read_in_place_and_scores_are_floats(load):
    x, wanted = batch_and_answers(content := files.classifier("int8"))
    model = load(content)
    (port,) = network_of(model).interface.inputs
    with pytest.raises(popcnn.InputError, match=r"takes int8 or floats.*with_preprocessing"):
        model.compile("reference")(x.view(np.uint8))
    model = model.with_preprocessing(mean=port.zero + 128, scale=port.scale)
    engine, pixels = model.compile("cpu", 1), x.view(np.uint8) ^ 128
    assert engine.summary().stages[0].steps[0] == "conv3x3"
    np.testing.assert_allclose(engine(pixels).astype(int), wanted, atol=1)
    best = Classifier(model, device="reference")(pixels[0])[0]
    assert best.score == pytest.approx((int(wanted.max(1)[0]) + 128) / 256, abs=1 / 256)


def test_an_export_to_onnx_takes_and_gives_floats(load):
    x, wanted = batch_and_answers(content := files.classifier("int8"))
    network = network_of(load(content))
    session = onnxruntime.InferenceSession(to_onnx(network).SerializeToString())
    (found,) = session.run(None, {"t0": network.interface.inputs[0].to_floats(x)})
    np.testing.assert_allclose(found * 256 - 128, wanted, atol=1.01)


def test_a_trace_has_each_tensors_bytes_by_its_name(load):
    model = files.unpacked(content := files.autoencoder("int8"))
    (graph,), (x,) = model.subgraphs, files.random_inputs(content)
    graph.outputs = graph.operators[0].outputs
    (wanted,) = files.run_litert(files.packed(model), [x])
    found = (
        load(content).compile("reference").trace(x)[graph.tensors[graph.outputs[0]].name.decode()]
    )
    np.testing.assert_array_equal(found, wanted.astype(int) + 128)


def test_it_loads_at_another_size(load):
    s = Sketch()
    content = s.file(s.conv(s.input(5, 5, 3), (4, 3, 3, 3), 2))
    assert load(content, input_shape=(8, 9, 3)).output_shapes == ((4, 5, 4),)


@pytest.mark.parametrize("lines", ["a\nb c\nd\ne\n", "\ufeffa\r\nb c\r\nd\r\ne", "a\nb"])
def test_labels_come_from_the_appended_archive(lines, tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(files.classifier("uint8"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", lines)
    assert popcnn.load(path).labels == (("a", "b c", "d", "e") if "e" in lines else None)


@pytest.mark.parametrize(("write", "unit"), [(json.dumps, 1), (repr, 32), (None, 1), (None, 32)])
def test_boxes_are_shares_of_the_input_or_pixels(write, unit, tmp_path):
    """One box of the 21 has a score, and it lies at (0.25, 0.5) with a size of (0.25, 0.5)."""
    s, rows = Sketch(), np.full((1, 6, 21), -20.0)
    rows[0, :4], rows[0, 5, 3] = [[0.25], [0.5], [0.25], [0.5]], 20
    rows[0, 0, 4:] = np.linspace(0.125, 0.875, 17)
    rows[0, :4] *= unit
    x = s.add("RESHAPE", s.conv(s.input(32, 32, 3), (126, 32, 32, 3), 1, files.VALID), [1, 6, 21])
    x = s.add("ADD", s.add("MUL", s.add("TANH", x), [1e-9], options="Mul"), rows, options="Add")
    boxes, scores = s.add(
        "SPLIT_V", x, [4, 2], np.array(1), options="SplitV", numSplits=2, outputs=2
    )
    y = s.add("CONCATENATION", boxes, s.add("LOGISTIC", scores), options="Concatenation", axis=1)
    (path := tmp_path / "net.tflite").write_bytes(s.file(y))
    if write:
        with zipfile.ZipFile(path, "a") as archive:
            notes = {"stride": 32, "task": "detect", "names": {0: "a", 1: "b"}}
            archive.writestr("notes", write(notes))
    model = popcnn.load(path)
    model = model if write else model.with_head("yolov8").with_labels(["a", "b"])
    model.save(tmp_path / "net.popcnn")
    detector = Detector(popcnn.load(tmp_path / "net.popcnn"), device="reference")
    (found,) = detector(np.zeros((64, 64, 3), np.uint8))
    assert (found.label, found.box) == ("b", pytest.approx((8, 16, 24, 48), abs=1e-3))


def test_buffers_may_follow_the_flatbuffer(load):
    x, wanted = batch_and_answers(content := files.autoencoder("int8"))
    model, tail, start = files.unpacked(content), b"", 2 * len(content) + 1
    for buffer in model.buffers[1:]:
        buffer.offset, buffer.size = start + len(tail), len(buffer.data)
        tail, buffer.data = tail + buffer.data.tobytes(), None
    found = load(files.packed(model).ljust(start, b"\0") + tail).compile("reference")(x)
    np.testing.assert_array_equal(found, wanted)


def _set(path, value):
    def change(model):
        *steps, last = path.split(".")
        for step in steps:
            model = model[int(step)] if step.isdigit() else getattr(model, step)
        setattr(model, last, value)

    return change


TENSORS, FIRST = "subgraphs.0.tensors", "subgraphs.0.operators.0"
FAULTS = {
    "does not run these operators: LSTM": _set("operatorCodes.0.deprecatedBuiltinCode", 16),
    "does not run these operators: number 999": _set("operatorCodes.0.builtinCode", 999),
    "tensor 't0': popcnn has no tensors of int16": _set(f"{TENSORS}.0.type", 7),
    "'t1': it is sparse": _set(f"{TENSORS}.1.sparsity", schema.SparsityParametersT()),
    "'t1': it is int8 of shape .* but has 259 bytes": _set(f"{TENSORS}.1.shape", [7, 2**30]),
    "'t1': its 7 scales do not suit": _set(f"{TENSORS}.1.quantization.quantizedDimension", 1),
    "'t0': one of its scales is negative": _set(f"{TENSORS}.0.quantization.scale", [np.nan]),
    "'t0' has the scale .* zero point 200": _set(f"{TENSORS}.0.quantization.zeroPoint", [200]),
    "past the limit of 268,435,456 values": _set(f"{TENSORS}.0.shape", [1, 2**30]),
    r"\(FULLY_CONNECTED\): it cannot reshape": _set(f"{TENSORS}.0.shape", [1, 38]),
    "fuses only ReLUs": _set(f"{FIRST}.builtinOptions.fusedActivationFunction", 5),
    "truncated or damaged.*no entry 99 in Tensors": _set(f"{FIRST}.inputs", [0, 99]),
    "truncated or damaged.*no entry 0 in Subgraphs": _set("subgraphs", []),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message, load):
    FAULTS[message](model := files.unpacked(files.autoencoder("int8")))
    with pytest.raises(popcnn.ModelError, match=f"net.TFLite.*{message}"):
        load(files.packed(model))


def test_a_truncated_file_is_refused(load):
    content = files.autoencoder("int8")
    for length in range(0, len(content) - 16, 23):
        with pytest.raises(popcnn.ModelError, match=r"net.TFLite.*(truncated|no TensorFlow Lite)"):
            load(content[:length])


def test_a_count_past_its_limit_is_refused_before_it_is_read(load):
    model = files.unpacked(files.autoencoder("int8"))
    model.subgraphs[0].operators *= 617  # a count that stands nowhere else in the file
    content = files.packed(model).replace(struct.pack("<I", 1234), struct.pack("<I", 2**31))
    with pytest.raises(popcnn.ModelError, match=f"limit of {limits.OPERATIONS.most:,} operations"):
        load(content)


def test_a_shared_buffer_counts_for_each_tensor(load):
    s = Sketch()
    model = files.unpacked(s.file(s.dense(s.input(512), 512, 512)))
    (graph,) = model.subgraphs
    graph.outputs = list(range(len(graph.tensors), len(graph.tensors) + 30))
    graph.tensors += [graph.tensors[1]] * 30
    with pytest.raises(popcnn.ModelError, match="bytes of tensors, names and options"):
        load(files.packed(model))
