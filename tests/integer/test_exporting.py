"""The exported model against the trainer's own evaluation, on every back end."""

import functools

import numpy as np
import onnx
import pytest

import popcnn
from popcnn import integer
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.cuda.runtime.compiler import compile_cubin
from popcnn.formats.onnx.export import write_onnx
from popcnn.graph.tensor import FLOAT32
from popcnn.integer.exporting import to_model
from popcnn.integer.layers import Wiring
from popcnn.integer.reference import Evaluation
from popcnn.integer.state import initial_state
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import optimize
from tests.backends.cuda.launch_plans import H100, launch_plan_of
from tests.integer import cases
from tests.support import Case, assert_matches_reference
from tests.support.exported import change_constant, editing, run_exported, run_file


def windows_after_dense():
    net = integer.Network((1, 4, 4))
    x = net.add(net.dense(net.input, 6), net.mean_pool(net.conv(net.input, 6)))
    net.max_pool(net.conv(x, 3, 2, padding=1), 2)
    return net


NETWORKS = cases.NETWORKS | {"windows_after_dense": windows_after_dense}


class Trained:
    def __init__(self, network, **options):
        trainer = cases.trainer(network, "reference", steps=3, **options)
        trainer.train()
        self.arguments = (trainer._wiring, trainer.recipe, trainer.state())

    @functools.cached_property
    def model(self):
        return to_model(*self.arguments)

    def disturb(self, seed):
        """Puts one in six of the state's arrays far from where training left it."""
        random = np.random.default_rng(seed)
        for name, array in self.arguments[2].items():
            if random.integers(6):
                continue
            if name.endswith("exponent"):
                array += random.choice([-70, -33, -9, -2, 2, 9, 33, 70])
            else:
                most = min(np.iinfo(array.dtype).max, 2**50) >> random.choice([0, 0, 5, 20])
                least = 0 if name.endswith("variance") else -most
                array[...] = random.integers(least, most + 1, array.shape)
        return self

    def assert_same_logits(self, device, batch=5):
        """The integers too, since float32 drops their low bits."""
        pixels = Case(self.model).pixels(batch)
        expected = Evaluation(*self.arguments).forward(pixels)
        graph, engine = (
            network_of(self.model).graph,
            self.model.compile(device, 1 if device == "cpu" else None),
        )
        integers = [name for name, x in graph.types.items() if x.format.is_int32][-1]
        found = engine.trace(pixels, layers=[integers, "logits"])
        np.testing.assert_array_equal(found[integers].ravel(), expected.q.ravel())
        logits = np.ldexp(expected.q[:, 0, 0].astype(np.float32), -np.clip(expected.s, -96, 126))
        np.testing.assert_array_equal(found["logits"], logits, strict=True)


@functools.cache
def resnet():
    return Trained(integer.build("resnet8", 10, (1, 12, 12)))


def random_case(seed):
    trained = Trained(cases.random_network(seed), **cases.random_options(seed))
    return trained.disturb(seed) if seed % 2 else trained


@pytest.mark.parametrize("options", [{}, cases.EVERY_OPTION], ids=["defaults", "options"])
@pytest.mark.parametrize("name", NETWORKS)
def test_awkward_networks_give_the_trainers_logits(name, options):
    trained = Trained(NETWORKS[name](), **options)
    trained.assert_same_logits("reference")
    trained.assert_same_logits("cpu")


@pytest.mark.parametrize("seed", range(60))
def test_random_networks_and_far_off_states(seed):
    trained = random_case(seed)
    trained.assert_same_logits("reference")
    if seed < 8:
        trained.assert_same_logits("cpu")


def test_the_longest_sums_fill_31_bits():
    net = integer.Network((4, 180, 180))
    net.dense(net.input, 2)
    wiring, recipe = Wiring(net.layers), integer.Recipe(1, 1, weights="int8")
    state = initial_state(wiring, recipe)
    state["1.weight"][...] = np.reshape([127, -127], (2, 1, 1, 1))
    white = np.full((1, 180, 180, 4), 255, np.uint8)
    sums = to_model(wiring, recipe, state).compile("cpu", 1).trace(white, layers="dense1.sums")
    assert sums["dense1.sums"].tolist() == [[white.size * 127**2, white.size * -(127**2)]]


def test_pixels_floats_and_onnx_agree():
    case = Case(resnet().model)
    engine, floats = case.model.compile("cpu", 1), case.floats(4)
    expected = case.model.compile("reference")(case.pixels(4))
    for logits in (
        engine(case.pixels(4)),
        engine(*floats),
        *run_exported(case.model, floats).values(),
    ):
        np.testing.assert_array_equal(logits, expected, strict=True)


def test_a_convolution_is_one_stage_and_only_the_logits_are_floats():
    model = resnet().model
    graph = optimize(network_of(model).pixel_graph)
    assert [name for name, x in graph.types.items() if x.format == FLOAT32] == ["logits"]
    stages = model.compile("cpu", 1).summary().stages
    others = [stage.name for stage in stages if stage.precision != "int8 x int8"]
    assert (len(stages), others) == (12, ["input.int8", "meanpool38.int8"])
    assert max(len(stage.steps) for stage in stages) == 8  # the last, with its mean


def test_the_file_follows_from_the_state_alone(tmp_path):
    wiring, recipe, state = resnet().arguments
    first, second = tmp_path / "first.popcnn", tmp_path / "second.popcnn"
    resnet().model.save(first)
    to_model(wiring, recipe, dict(reversed(state.items()))).save(second)
    assert first.read_bytes() == second.read_bytes()
    loaded = popcnn.load(first)
    assert loaded.preprocessing.resize == "stretch"
    assert_matches_reference(loaded.compile("reference"), resnet().model, Case(loaded).pixels(2))


def test_its_gpu_kernels_compile(capfd):
    launch_plan = launch_plan_of(network_of(Trained(cases.pooled()).model).pixel_graph)
    for unit in launch_plan.write_units(Schedule.THROUGHPUT):
        assert compile_cubin(unit, H100).startswith(b"\x7fELF")
    assert capfd.readouterr() == ("", "")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_random_networks_on_a_gpu(seed):
    random_case(seed).assert_same_logits("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_awkward_networks_on_a_gpu(name):
    Trained(NETWORKS[name]()).assert_same_logits("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 300])
def test_a_resnet_on_a_gpu(batch):
    resnet().assert_same_logits("cuda", batch)


@pytest.fixture
def exported(tmp_path):
    write_onnx(network_of(resnet().model), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_an_onnx_export_loads_onto_the_same_kernels(exported):
    model, again = resnet().model, popcnn.load(exported)
    engine, twin = (x.compile("cpu", 1) for x in (model, again))
    pixels = Case(model).pixels(4)
    np.testing.assert_array_equal(twin(pixels), engine(pixels), strict=True)
    found, wanted = ([(x.name, x.kernel) for x in y.summary().stages] for y in (twin, engine))
    assert found == wanted


@pytest.mark.parametrize("seed", range(12))
def test_an_onnx_export_loads_with_the_same_integers(seed, tmp_path):
    model = random_case(seed).model
    write_onnx(network_of(model), tmp_path / "net.onnx")
    again, pixels = popcnn.load(tmp_path / "net.onnx"), Case(model).pixels(3)
    found, wanted = (x.compile("reference").trace(pixels) for x in (again, model))
    for name, values in wanted.items():
        if values.dtype.kind != "f" or name == "logits":
            np.testing.assert_array_equal(found[name], values, name, strict=True)


def assert_as_in_onnx_runtime(path):
    (x,) = Case(resnet().model).floats(4)
    (wanted,) = run_file(path, x)
    assert not np.array_equal(wanted, resnet().model.compile("reference")(x))
    np.testing.assert_array_equal(popcnn.load(path).compile("reference")(x), wanted, strict=True)


@pytest.mark.parametrize(
    ("constant", "change"),
    [
        ("input.bytes/factor", lambda x: x / 3),
        ("conv1/weights", lambda x: x[::-1]),
        ("conv1/zero", lambda x: x + 1),
        ("batchnorm2/biases", lambda x: x // 2),
        ("batchnorm2/divisor", lambda x: 2 * x),
        ("input.int8/limit", lambda x: x + 50),
        ("logits/scale", lambda x: 3 * x),
    ],
)
def test_edited_constants_of_an_onnx_export_count(exported, constant, change):
    change_constant(exported, constant, change)
    assert_as_in_onnx_runtime(exported)


def insert_after(path, tensor, op_type):
    with editing(path) as graph:
        index, node = next(x for x in enumerate(graph.node) if x[1].output[0] == tensor)
        node.output[0] = "before"
        graph.node.insert(index + 1, onnx.helper.make_node(op_type, ["before"], [tensor]))


@pytest.mark.parametrize(("tensor", "op_type"), [("logits", "Neg"), ("input.bytes/Mul", "Abs")])
def test_nodes_added_to_an_onnx_export_count(exported, tensor, op_type):
    insert_after(exported, tensor, op_type)
    assert_as_in_onnx_runtime(exported)


def negate_wide_logits(path):
    last = network_of(resnet().model).graph.producers["logits"].operands[0]
    change_constant(path, f"{last}/biases", lambda x: x + 2**25)
    insert_after(path, last, "Neg")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda x: change_constant(x, "batchnorm2/divisor", lambda d: d + 1), "power of two"),
        (lambda x: change_constant(x, "batchnorm2/factors", lambda f: f << 40), "32-bit factors"),
        (lambda x: insert_after(x, "batchnorm2/Mul", "Neg"), "no exact form"),
        (lambda x: insert_after(x, "conv1", "Neg"), "runs in float32"),
        (negate_wide_logits, "would round them"),
    ],
)
def test_an_edit_that_would_not_run_exactly_is_refused(exported, edit, words):
    edit(exported)
    with pytest.raises(popcnn.ModelError, match=rf"net\.onnx: .*{words}.*export the model again"):
        popcnn.load(exported)
