"""Links exports into C programs, and runs those natively or in an emulator.

A new target is a row of `MACHINES`. Its `port` is a C file that defines `receive` and `send`,
which move bytes from and to the test, and that calls `main`.
"""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import popcnn
from benchmarks.deploy import cortex_m
from popcnn.graph.network import Network
from popcnn.runtime.model import network_of

HERE = Path(__file__).parent
STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
FREESTANDING = ("-ffreestanding", "-nostdlib", "-static", "-fuse-ld=lld")
WASM_COMPILER = ("clang", "--target=wasm32", "-ffreestanding", "-nostdlib")


def require_tools(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no {', '.join(map(str, missing))}: install the packages that .ci/run lists")


@dataclass(frozen=True)
class Machine:
    target: str
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()
    port: str = "linux.c"

    def link(self, folder, source, objects=("net.o",)):
        """Makes `program` in the folder, from the text of its `main`."""
        require_tools(self.compiler[0], *self.emulator[:1])
        (folder / "main.c").write_text(source)
        files = ["main.c", HERE / self.port, *objects]
        subprocess.run([*self.compiler, *STRICT, *files, "-o", "program"], cwd=folder, check=True)

    def execute(self, folder, given):
        """The bytes that the program sends, if it receives those `given`."""
        command = [*self.emulator, folder / "program"]
        return subprocess.check_output(command, input=given, cwd=folder, timeout=300)

    def run(self, folder, inputs, outputs):
        """Links `net.o`, calls it for each image of the inputs, and fills the outputs."""
        arrays = {f"a{number}": x for number, x in enumerate((*inputs, *outputs))}
        declared = [f"static {_C_TYPES[x.dtype.name]} {a}[{x[0].size}];" for a, x in arrays.items()]
        names, batch = list(arrays), len(inputs[0])
        call = [
            *(f"receive({a}, sizeof {a});" for a in names[: len(inputs)]),
            f"net_run({', '.join(names)}, memory + MARGIN);",
            *(f"send({a}, sizeof {a});" for a in names[len(inputs) :]),
        ]
        self.link(folder, _MAIN.format(arrays="\n".join(declared), call="\n".join(call)))
        given = [np.uint32(batch), *(x[image] for image in range(batch) for x in inputs)]
        sent = self.execute(folder, b"".join(x.tobytes() for x in given))
        results = np.frombuffer(sent, [("", y.dtype, y.shape[1:]) for y in outputs])
        assert len(results) == batch
        for y, field in zip(outputs, results.dtype.names, strict=True):
            y[...] = results[field]

    def engine(self, model, folder):
        """An engine whose calls and traces are exported, linked and run here."""
        return popcnn.Engine(network_of(model), _Backend(self, folder))


@dataclass(frozen=True)
class Board(Machine):
    """QEMU's Cortex-M4, with the example's start-up code. The program's bytes go through files."""

    def execute(self, folder, given):
        (folder / "given").write_bytes(given)
        command = [*self.emulator, "-kernel", "program"]
        subprocess.run(command, stdin=subprocess.DEVNULL, cwd=folder, timeout=300, check=True)
        return (folder / "sent").read_bytes()


def _arm(target, triple, *emulator):
    return Machine(target, ("clang", f"--target={triple}", *FREESTANDING), emulator)


# No row links a library, so an undefined symbol is an error. Each CPU is the least of its target.
MACHINES = {
    machine.target: machine
    for machine in (
        Machine("native", ("gcc", "-ffreestanding", "-nostdlib", "-static")),
        _arm("aarch64", "aarch64-linux-gnu", "qemu-aarch64", "-cpu", "cortex-a53"),
        _arm("aarch64-dotprod", "aarch64-linux-gnu", "qemu-aarch64", "-cpu", "cortex-a76"),
        _arm("armv7", "armv7-linux-gnueabihf", "qemu-arm", "-cpu", "cortex-a8"),
        Board(
            "cortex-m4", (*cortex_m.LINK, "-Wl,--defsym=ram_bytes=4M"), cortex_m.QEMU, "cortex_m.c"
        ),
        Machine("wasm32", WASM_COMPILER, ("node", str(HERE / "wasm.mjs")), "wasm.c"),
    )
}

_MAIN = """
#include "net.h"
void receive(void *bytes, unsigned size);
void send(const void *bytes, unsigned size);

enum {{ MARGIN = 64, END = MARGIN + NET_WORKSPACE_BYTES }};
static _Alignas(NET_WORKSPACE_ALIGNMENT) unsigned char memory[END + MARGIN];
{arrays}

int main(void) {{
    uint32_t calls;
    receive(&calls, sizeof calls);
    for (unsigned i = 0; i < sizeof memory; i++) memory[i] = 255; /* NaN, as floats */
    while (calls--) {{
        {call}
    }}
    for (unsigned i = 0; i < MARGIN; i++)
        if ((memory[i] & memory[END + i]) != 255) return 1;
    return 0;
}}
"""
_C_TYPES = {"float32": "float", "int32": "int32_t", "int8": "int8_t", "uint8": "uint8_t"}


class _Backend:
    description = "an export"

    def __init__(self, machine, folder):
        self._machine, self._folder = machine, folder

    def compile(self, graph):
        return _Program(self._machine, self._folder, graph)


class _Program:
    def __init__(self, machine, folder, graph):
        self._machine, self._folder, self._graph = machine, folder, graph

    def run(self, inputs, outputs):
        popcnn.Model(Network(self._graph)).export(self._folder / "net.o", self._machine.target)
        self._machine.run(self._folder, inputs, outputs)
