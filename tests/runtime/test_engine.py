from dataclasses import replace

import numpy as np
import pytest

import popcnn
from popcnn import InputError
from popcnn.graph.interface import Interface, Port
from popcnn.graph.network import Network
from popcnn.runtime.model import network_of
from tests.support import HAND_MADE, Case
from tests.support.hand_made import Sketch


@pytest.fixture(scope="module", params=["reference", "cpu"])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def case():
    return HAND_MADE["pixel_means_by_channel"]()


@pytest.fixture(scope="module")
def engine(case, device):
    return case.model.compile(device)


def test_an_empty_batch_gives_empty_results(engine, case):
    for inputs in case.inputs(0):
        assert engine(*inputs).shape == (0, 10)
        assert engine.trace(*inputs)["sign1"].shape == (0, 33, 9, 11)


def test_any_layout_and_float_type_gives_the_same(engine, case):
    (floats,), pixels = case.floats(4), case.pixels(4)
    expected = engine(floats)
    unaligned = np.frombuffer(b"\0" + floats.tobytes(), np.float32, offset=1).reshape(floats.shape)
    forms = [floats.astype(dtype) for dtype in (np.float16, np.float64, ">f4")]
    forms += [np.asfortranarray(floats), np.repeat(floats, 2, axis=3)[..., ::2], floats.tolist()]
    for x in (*forms, unaligned, pixels, np.asfortranarray(pixels)):
        np.testing.assert_array_equal(engine(x), expected, strict=True)
    np.testing.assert_array_equal(engine(pixels[::-1]), expected[::-1])


def test_grey_pixels_may_leave_out_their_channel(device):
    b = Sketch()
    case = Case(b.finish(b.conv(b.input((1, 5, 6)), 4)))
    engine, pixels = case.model.compile(device), case.pixels(3)
    np.testing.assert_array_equal(engine(pixels[..., 0]), engine(pixels))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([np.zeros((1, 3, 9, 10))], r"\(batch, 3, 9, 11\), not \(1, 3, 9, 10\)"),
        ([np.zeros((3, 9, 11))], r"x\[None\]"),
        ([np.zeros((1, 9, 11, 3))], "Transpose"),
        ([np.zeros((1, 3, 9, 11), np.uint8)], "Transpose"),
        ([np.zeros((1, 3, 9, 11), np.int64)], "int64"),
        ([np.zeros((1, 3, 9, 11), complex)], "complex"),
        (["cat.png"], "takes floats"),
        ([1.0], "must have the shape"),
        ([[[1.0], [1.0, 2.0]]], "not an array"),
        ([], "takes 1 input"),
    ],
)
def test_bad_input_is_named(engine, inputs, message):
    with pytest.raises(InputError, match=message):
        engine(*inputs)


def test_out_takes_the_result(engine, case):
    out = np.zeros((3, 10), np.int32)
    assert engine(case.pixels(3), out=out) is out
    np.testing.assert_array_equal(out, engine(case.pixels(3)))


@pytest.mark.parametrize(
    "out",
    [
        np.zeros((2, 10), np.int32),
        np.zeros((3, 10), np.float32),
        np.zeros((3, 20), np.int32)[:, ::2],
        np.frombuffer(bytes(120), np.int32).reshape(3, 10),
        (np.zeros((3, 10), np.int32),) * 2,
    ],
)
def test_an_unsuitable_out_is_refused(engine, case, out):
    with pytest.raises(InputError, match="out"):
        engine(case.pixels(3), out=out)


def test_several_inputs_and_outputs(device):
    case = HAND_MADE["several_inputs_and_outputs"]()
    engine, (first, second, vector) = case.model.compile(device), case.floats(2)
    assert tuple(y.shape[1:] for y in engine(first, second, vector)) == case.model.output_shapes
    with pytest.raises(InputError, match="batch sizes: 2 and 1"):
        engine(first, second, vector[:1])
    with pytest.raises(InputError, match="uint8"):
        engine(first.astype(np.uint8), second, vector)


def test_pixels_need_preprocessing(device):
    b = Sketch()
    with pytest.raises(InputError, match="with_preprocessing"):
        b.build(b.stem()).compile(device)(np.zeros((1, 9, 11, 3), np.uint8))


def test_trace_gives_the_layers_that_are_asked_for(engine, case):
    pixels = case.pixels(2)
    assert list(engine.trace(pixels)) == ["conv1", "sign1", "dense1"]
    assert np.unique(engine.trace(pixels, layers="sign1")["sign1"]).tolist() == [-1, 1]
    with pytest.raises(InputError, match="no layer 'conv9'"):
        engine.trace(pixels, layers=["conv9"])


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_out_may_overlap_the_input(shift):
    random, builder = np.random.default_rng(0), popcnn.Builder()
    y = builder.conv(builder.input((8, 40, 40)), random.normal(size=(8, 8, 3, 3)), padding=1)
    engine = builder.build(y).compile("cpu")
    memory = random.standard_normal((5, 8, 40, 40), np.float32)
    wanted = engine(memory[1:4])
    np.testing.assert_array_equal(engine(memory[1:4], out=memory[1 + shift :][:3]), wanted)


def test_outputs_that_overlap_are_refused():
    builder = popcnn.Builder()
    x, y = builder.input((8,)), np.ones((3, 8), np.float32)
    engine = builder.build(builder.relu(x), builder.tanh(x)).compile("reference")
    with pytest.raises(popcnn.InputError, match="share memory"):
        engine(y.copy(), out=(y, y))


def test_a_model_without_a_batch_gives_its_declared_shape_on_every_call():
    b, ports = popcnn.Builder(), (Port((1, 4), "float32"),)
    network = network_of(b.build(b.relu(b.input((4,)))))
    model = popcnn.Model(replace(network, interface=Interface(ports, ports, has_batch=False)))
    engine, x = model.compile("reference"), np.ones((1, 4), np.float32)
    assert [engine(x).shape, engine(x).shape] == [(1, 4), (1, 4)]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_declared_byte_saturates(device):
    b = popcnn.Builder()
    graph = network_of(b.build(b.affine(b.input((3,)), [1e9, 1, -1e9], [0, 0, 0]))).graph
    ports = (Port((1, 3), "int8", 0.5, 1),)
    engine = popcnn.Model(Network(graph, interface=Interface(ports, ports))).compile(device, 1)
    assert engine(np.full((1, 3), 7, np.int8)).tolist() == [[127, 7, -128]]


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_repeated_calls_of_several_batch_sizes_give_new_arrays(dtype):
    b = popcnn.Builder()
    graph = network_of(b.build(b.affine(b.input((3,)), [1, 2, 3], [0, 0, 0]))).graph
    ports = (Port((1, 3), "int8", 1.0, 0),)
    engine = popcnn.Model(Network(graph, interface=Interface(ports, ports))).compile("cpu", 1)
    batches = [1, 2, 1, 0, 2]
    results = [engine(np.full((batch, 3), x, dtype)) for x, batch in enumerate(batches)]
    for x, (batch, y) in enumerate(zip(batches, results, strict=True)):
        assert (y.dtype, y.tolist()) == (np.int8, [[x, 2 * x, 3 * x]] * batch)
