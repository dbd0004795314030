"""Flash, RAM and instructions a run on a Cortex-M4, under QEMU.

    python -m benchmarks.deploy.cortex_m [MODEL ...]

With no models, it runs two CIFAR-10 networks with seeded weights, each at several precisions.
Each export is linked with the RAM that it says it needs, plus 640 bytes, and its scores are checked
against the reference.

QEMU does not model time. With `-icount`, its clock counts instructions, which are not cycles.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import popcnn
from benchmarks.few_bit_networks import WIDTHS, Network
from popcnn.backends.cpu.export.header import parameters_of
from popcnn.graph.builder import Tensor
from popcnn.runtime.exporting import Export
from popcnn.runtime.model import network_of
from popcnn.tables import format_table

EXAMPLE = Path(__file__).parents[2] / "examples" / "cortex-m"
LINK = (
    *("clang", "--target=thumbv7em-none-eabihf", "-mcpu=cortex-m4", "-ffreestanding", "-nostdlib"),
    *("-fuse-ld=lld", f"-Wl,-T,{EXAMPLE / 'board.ld'}", "-Wl,--defsym=flash_bytes=4M"),
    *("-I.", f"-I{EXAMPLE}", str(EXAMPLE / "startup.c")),
)
QEMU = ("qemu-system-arm", "-machine", "mps2-an386", "-nographic", "-semihosting")
_INSTRUCTIONS_A_TICK = 40  # one takes 1 ns, and the board's timer runs at 25 MHz
_OWN_BYTES = 512 + 128  # the program's own stack, and alignment


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", type=Path)
    paths = parser.parse_args().models
    rows = [("model", "MACs", "flash", "RAM", "stack", "instructions", "a MAC")]
    for name, model in [(path.stem, popcnn.load(path)) for path in paths] or seeded_models():
        with tempfile.TemporaryDirectory() as folder:
            export, instructions = measure(model, Path(folder))
        macs = export.summary.macs
        counts = macs, export.flash_bytes, export.ram_bytes, export.stack_bytes, instructions
        rows.append((name, *(f"{count:,}" for count in counts), f"{instructions / macs:.2f}"))
    print(format_table(rows, "<>>>>>>"))


def measure(model: popcnn.Model, folder: Path) -> tuple[Export, int]:
    """Its export, and the instructions of one run."""
    export, random = model.export(folder / "net.o", "cortex-m4"), np.random.default_rng(0)
    (source,), (result,) = parameters_of(network_of(model))
    x = random.integers(0, 256, (1, *source.shape)).astype(source.dtype)
    x.tofile(folder / "input")

    flags = [f"-DINPUT_TYPE={source.type}", f"-DOUTPUT_TYPE={result.type}"]
    flags += [f"-Wl,--defsym=ram_bytes={export.ram_bytes + _OWN_BYTES}"]
    link = [*LINK, *flags, Path(__file__).with_suffix(".c"), "net.o", "-o", "program"]
    for command in (link, [*QEMU, "-icount", "shift=0", "-kernel", "program"]):
        subprocess.run(command, stdin=subprocess.DEVNULL, cwd=folder, check=True)

    output, expected = np.fromfile(folder / "output", np.uint8), model.compile("reference")(x)
    if result.port and result.port.dtype != result.dtype:  # the export gives real values
        expected = result.port.to_floats(expected)
    tolerance = 1e-5 * abs(expected.astype(float)).max()
    np.testing.assert_allclose(output[4:].view(result.dtype), expected.ravel(), atol=tolerance)
    return export, int(output[:4].view(np.uint32)[0]) * _INSTRUCTIONS_A_TICK


def seeded_models() -> Iterator[tuple[str, popcnn.Model]]:
    for network in (resnet8, vgg):
        floats = build(network, Floats())
        yield f"{network.__name__}, binary", build(network, Bits())
        yield f"{network.__name__}, W2A2", build(network, FewBits())
        yield f"{network.__name__}, int8", in_int8(floats)
        yield f"{network.__name__}, float32", floats


def in_int8(model: popcnn.Model) -> popcnn.Model:
    images = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    return popcnn.quantize(model, images, device="reference", max_noise=1.0).model


class Floats(Network):
    """Layers at one precision."""

    def __init__(self) -> None:
        super().__init__(WIDTHS["W2A2"])

    def sums(self, x: Tensor, filters: int, size: int = 3, stride: int = 1) -> Tensor:
        return self.conv(x, self.draw(filters, x, size), stride=stride, padding=size // 2)

    def first(self, x: Tensor, filters: int) -> Tensor:
        return self.sums(x, filters)

    def activate(self, x: Tensor) -> Tensor:
        return self.relu(x)

    def scores(self, x: Tensor) -> Tensor:
        return self.dense(x, self.draw(10, x, x.shape[1]).reshape(10, -1))

    def draw(self, filters: int, x: Tensor, size: int) -> np.ndarray:
        shape = filters, x.shape[0], size, size
        return self.random.normal(0, math.prod(shape[1:]) ** -0.5, shape)


class Bits(Floats):
    def sums(self, x: Tensor, filters: int, size: int = 3, stride: int = 1) -> Tensor:
        return self.binary_conv(x, self.draw(filters, x, size), stride=stride, padding=size // 2)

    def activate(self, x: Tensor) -> Tensor:
        return self.sign(x, self.random.normal(size=x.shape[0]))

    def scores(self, x: Tensor) -> Tensor:
        return self.binary_dense(x, self.draw(10, x, x.shape[1]).reshape(10, -1))


class FewBits(Floats):
    def sums(self, x: Tensor, filters: int, size: int = 3, stride: int = 1) -> Tensor:
        return self.normed(x, filters, size, stride)

    def first(self, x: Tensor, filters: int) -> Tensor:
        return self.normed(self.levels(x, bits=8), filters, int8=True)

    def activate(self, x: Tensor) -> Tensor:
        return self.levels(x)

    def scores(self, x: Tensor) -> Tensor:
        return self.normed(x, 10, None, int8=True)


def resnet8(b: Floats, x: Tensor) -> Tensor:
    """The convolutions of MLPerf Tiny's ResNet. It ends in a max pool, so that bits stay bits."""
    first = b.first(x, 16)
    x = b.activate(first)
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        inner = b.activate(b.sums(x, filters, 3, stride))
        if stride > 1:
            shortcut = b.sums(x, filters, 1, stride)
        else:
            shortcut = b.truncate(first) if isinstance(b, Bits) else x  # bits cannot be added
        x = b.activate(b.add(b.sums(inner, filters), shortcut))
    return b.max_pool(x, 8)


def vgg(b: Floats, x: Tensor) -> Tensor:
    x = b.max_pool(b.activate(b.sums(b.activate(b.first(x, 32)), 32)), 2)
    for filters in (64, 128):
        x = b.max_pool(b.activate(b.sums(b.activate(b.sums(x, filters)), filters)), 2)
    return x


def build(network: Callable[[Floats, Tensor], Tensor], b: Floats) -> popcnn.Model:
    return b.build(b.scores(network(b, b.input((3, 32, 32))))).with_preprocessing(mean=128)


if __name__ == "__main__":
    main()
