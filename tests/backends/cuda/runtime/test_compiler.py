"""The kernels compile for every generation, with no GPU at hand."""

import numpy as np
import pytest

import popcnn
from popcnn.backends.cuda.codegen.launch_plan import ceiling_kernels
from popcnn.backends.cuda.codegen.target import Path, Target, best_path
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.cuda.runtime.boxes import boxes_source
from popcnn.backends.cuda.runtime.compiler import compile_cubin
from popcnn.backends.cuda.runtime.images import resize_source
from popcnn.backends.cuda.runtime.nvjpeg import scans_source
from popcnn.graph.boxes import without_decoding
from popcnn.graph.images import fitting_of
from popcnn.runtime.model import network_of
from tests.backends.cuda.launch_plans import H100, launch_plan_of
from tests.support.detectors import toy_detector
from tests.support.families import write_export

ELF = b"\x7fELF"
NAME = "*/ #error \n"


@pytest.fixture(scope="module")
def graph():
    """Pixels, floats and bits into convolutions, and each kind of kernel."""
    random, b = np.random.default_rng(0), popcnn.Builder()
    x = b.input((3, 9, 12), name=NAME + "input")
    first = b.binary_conv(x, random.normal(size=(70, 3, 3, 3)), padding=1, name=NAME)
    sums = b.binary_conv(b.sign(first), random.normal(size=(130, 70, 3, 3)), padding=1)
    total = b.add(sums, b.truncate(first))
    floats = b.binary_conv(b.affine(b.max_pool(total, 2), 0.5), random.normal(size=(8, 130, 1, 1)))
    scores = b.binary_dense(b.sign(floats), random.normal(size=(10, 8 * 24)))
    mixed = b.mish(b.conv(b.depthwise_conv(floats, np.ones((8, 3, 3))), np.ones((7, 8, 1, 1))))
    model = b.build(scores, b.softmax(b.mean_pool(mixed, 2)))
    return network_of(model.with_preprocessing()).pixel_graph


# Schedules differ in their barriers and in their tiles' sizes, but not in their templates, except
# that wgmma has one of its own. So each target takes one or two of them.
@pytest.mark.parametrize(
    ("capability", "path", "schedules"),
    [
        (75, "xor", ["single"]),
        (75, "popc", ["latency"]),
        (80, "mma", ["single"]),
        (89, "mma", ["throughput"]),
        (90, "wgmma", ["throughput", "latency"]),
        (120, "int8", ["single"]),
    ],
)
def test_every_kernel_compiles(graph, capability, path, schedules, capfd):
    target = Target(capability, 40, 2**16, Path(path))
    launch_plan = launch_plan_of(graph, target)
    units = [unit for name in schedules for unit in launch_plan.write_units(Schedule(name))]
    for source in [*units, ceiling_kernels(target)[0]]:
        assert compile_cubin(source, target).startswith(ELF)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("capability", [75, 80, 90, 120])
def test_the_kernels_for_images_and_boxes_compile(capability, capfd, tmp_path):
    """The tests of `popcnn.vision` run them."""
    network = network_of(toy_detector())
    target = Target(capability, 40, 2**16, best_path(capability, ""))
    yolox = popcnn.load(write_export(tmp_path, "yolox")).with_head("yolox")
    antialiased = fitting_of(network_of(toy_detector(interpolation="bicubic")))
    for source in (
        resize_source(fitting_of(network)),
        resize_source(antialiased, to_pixels=True),
        boxes_source(without_decoding(network)[1]),
        boxes_source(network_of(yolox).tables),
        scans_source(),
    ):
        assert compile_cubin(source, target).startswith(ELF)
    assert capfd.readouterr() == ("", "")


def test_layer_names_stay_out_of_the_source(graph):
    assert "#error" not in launch_plan_of(graph).write_units(Schedule.SINGLE)[0]


def test_the_dump_holds_the_source(tmp_path, monkeypatch):
    monkeypatch.setenv("POPCNN_DUMP", str(tmp_path))
    source = resize_source(fitting_of(network_of(toy_detector())))
    compile_cubin(source, H100)
    assert [path.read_text() for path in tmp_path.glob("*.cu")] == [source]


def test_an_error_has_the_compilers_words():
    with pytest.raises(popcnn.DeviceError, match='identifier "missing" is undefined'):
        compile_cubin("constexpr int a = missing;", H100)
