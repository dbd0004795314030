"""The Cortex-M4's own kernels, its memory, and the example. `test_machines.py` runs there too."""

import subprocess

import numpy as np
import pytest

import popcnn
from benchmarks.deploy import cortex_m
from popcnn.demo.samples import MODEL, read_samples
from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY, TERNARY, Format
from tests.deploy.machines import MACHINES, require_tools
from tests.support import Case, assert_close
from tests.support.few_bits import WEIGHTS, FewBitSketch
from tests.support.number_cases import NumberSketch

BOARD = MACHINES["cortex-m4"]

# The windows are read in place, by rows, or tap by tap. The last leaves a map of one pixel.
WINDOWS = [
    {"size": 1},
    {"size": (2, 3), "padding": 0},
    {"size": 3, "stride": 2, "padding": (0, 2, 1, 0)},
    {"size": 3, "dilation": 2},
    {"size": (5, 7), "padding": 0},
]


def outputs_and_expected(model, inputs, folder):
    engines = BOARD.engine(model, folder), model.compile("reference")
    return zip(*(engine(*inputs) for engine in engines), strict=True)


def assert_exact(model, folder):
    for result, expected in outputs_and_expected(model, Case(model).inputs(1)[-1], folder):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_bytes_by_weights_of_each_width(tmp_path):
    b = FewBitSketch("8", "3signed")
    x, formats = b.levels(b.input((12, 5, 7))), [*WEIGHTS.values(), Format(-100, 100, 200)]
    windows = zip(formats, 2 * WINDOWS, strict=False)
    plain = [b.sums(x, 9, format=format, **window) for format, window in windows]
    grouped = [b.sums(x, 15, groups=3), b.sums(x, 24, 1, groups=12, format=TERNARY)]
    assert_exact(b.build(*plain, *grouped), tmp_path)


def test_depthwise_bytes(tmp_path):
    b = FewBitSketch("8", "4signed")
    x = b.levels(b.input((6, 5, 7)))
    windows = zip(WEIGHTS.values(), [{"size": (1, 11)}, {"size": 5}, *WINDOWS], strict=True)
    assert_exact(b.build(*(b.sums(x, 6, groups=6, format=f, **w) for f, w in windows)), tmp_path)


def test_bits(tmp_path):
    b = FewBitSketch("1", "1")
    x = b.sign(b.sums(b.input((3, 5, 7)), 93))  # on pixels
    sums = [b.sums(x, 11, **window) for window in WINDOWS]
    padded = b.binary_conv(x, b.random.normal(size=(13, 93, 3, 3)), padding=1, pad_value=-1)
    shortcut = b.add(b.sums(x, 21), padded)
    model = b.finish(*sums, b.max_pool(b.sign(shortcut), 3, ceil_mode=True), b.sums(x, 6, groups=3))
    assert_exact(model, tmp_path)


def test_the_longest_runs_of_equal_and_of_opposite_bits(tmp_path):
    b = FewBitSketch("1", "1")
    ones = b.sign(b.input((700, 5, 5)), -9)
    ends = np.resize([-1, 1], 3)[:, None, None, None]
    assert_exact(b.build(*(b.sums(ones, 3, size, values=ends) for size in (3, 5))), tmp_path)


@pytest.mark.parametrize("form", [0, 1], ids=["planes", "pixels"])
def test_floats(form, tmp_path):
    b = FewBitSketch("t", "8")
    x = b.input((3, 5, 7))
    inner = b.floats(x, 10, **WINDOWS[2])
    layers = [b.depthwise(x), b.sums(x, 6, groups=3)]
    if not form:
        layers += [b.depthwise(inner, 5), b.sums(inner, 10, groups=10, format=BINARY)]
        layers += [b.sums(inner, 5, format=WEIGHTS["8"]), b.floats(inner, 6, 1, groups=2)]
    model = b.finish(*layers, b.scores(inner))
    for result, expected in outputs_and_expected(model, Case(model).inputs(1)[form], tmp_path):
        assert_close(result, expected)


def test_functions_that_take_float64_elsewhere(tmp_path):
    sizes = np.float32([*np.geomspace(1e-44, 1e30, 300), *np.linspace(0, 8, 300), np.inf, np.nan])
    b = NumberSketch()
    x = b.input((1, 2, len(sizes)))
    functions = [b.raw(ops.Activation(name), x) for name in ("log", "sin", "cos")]
    model = b.build(*functions, b.raw(ops.WithConstant("power", np.float32([-0.75])), x))
    pairs = outputs_and_expected(model, [np.stack([sizes, -sizes])[None, None]], tmp_path)
    for pair, tolerances in zip(pairs, [(3e-7, 0), (0, 1e-6), (0, 1e-6), (1e-5, 0)], strict=True):
        np.testing.assert_allclose(*pair, *tolerances)


@pytest.mark.parametrize(("weights", "bits"), [("1", 1), ("t", 2), ("3", 4), ("8", 8)])
def test_weights_keep_their_width_in_flash(weights, bits, tmp_path):
    b = FewBitSketch(weights, "2")
    model = b.build(b.sums(b.levels(b.input((1024,))), 256, None))
    assert 0 < model.export(tmp_path / "net.o", "cortex-m4").flash_bytes - 32768 * bits < 2048


def test_a_large_pool_keeps_no_map_of_sums(tmp_path):
    b = FewBitSketch("1", "1")
    model = b.finish(b.max_pool(b.sign(b.sums(b.input((3, 32, 32)), 64)), 32))
    assert model.export(tmp_path / "net.o", "cortex-m4").workspace_bytes < 32 * 32 * 8 + 2048


STACK_MAIN = """
#include "net.h"
void send(const void *bytes, unsigned size);

static _Alignas(NET_WORKSPACE_ALIGNMENT) unsigned char workspace[NET_WORKSPACE_BYTES];
static uint8_t pixels[NET_INPUT_SIZE];
static float scores[NET_OUTPUT_SIZE];

int main(void) {
    volatile uint32_t *top;
    int32_t words = 1024;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (int i = 1; i <= words; i++) top[-i] = 0xDEADBEEF;
    net_run(pixels, scores, workspace);
    while (top[-words] == 0xDEADBEEF) words--;
    send(&words, sizeof words);
    return 0;
}
"""


def test_the_stack_is_counted(tmp_path):
    demo = popcnn.load(MODEL)
    export = demo.export(tmp_path / "net.o", "cortex-m4")
    BOARD.link(tmp_path, STACK_MAIN)
    used = 4 * np.frombuffer(BOARD.execute(tmp_path, b""), np.int32).item()
    assert used <= export.stack_bytes <= min(used + 8, 512)  # a frame may end in padding
    assert b".note.GNU-stack" not in export.path.read_bytes()  # GNU's linker would warn
    assert export.ram_bytes == export.workspace_bytes + export.stack_bytes + 28 * 28 + 10 * 4


def test_a_resnet_runs_in_little_more_than_two_maps(tmp_path):
    """The benchmark links it with no more RAM than it asks for, and checks its scores."""
    require_tools(BOARD.compiler[0], BOARD.emulator[0])
    model = cortex_m.in_int8(cortex_m.build(cortex_m.resnet8, cortex_m.Floats()))
    export, _ = cortex_m.measure(model, tmp_path)
    assert export.workspace_bytes < 2 * 16 * 32 * 32 + 4096


def test_the_example(tmp_path):
    demo = popcnn.load(MODEL)
    require_tools("make", BOARD.compiler[0], BOARD.emulator[0])
    demo.export(tmp_path / "net.o", "cortex-m4")
    make = ["make", "-s", "-f", cortex_m.EXAMPLE / "Makefile", "run"]
    make += ["CC=clang --target=arm-none-eabi -fuse-ld=lld"]

    def printed(pixels):
        pixels.tofile(tmp_path / "image.raw")
        result = subprocess.run(make, cwd=tmp_path, input="", capture_output=True, text=True)
        return result.stderr.splitlines()[0]

    pixels = read_samples()[0][:2]
    for image, best in zip(pixels, demo.compile("reference")(pixels).argmax(1), strict=True):
        assert printed(image) == f"class {best}: {demo.labels[best]}"
    assert printed(pixels) == "image.raw must hold 784 bytes of pixels"
