"""Phases as launches, and their source. It needs no GPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

from popcnn.backends.cuda.blueprint import MAX_SLOTS
from popcnn.integer.cuda.functions import Function, write_function
from popcnn.integer.cuda.tiles import THREADS
from popcnn.integer.program.kernel import Kernel
from popcnn.integer.program.machine import Call, Phase


@dataclass(frozen=True)
class Bundle:
    """One launch's kernels, each with its count of calls. Each call has blocks of its own."""

    members: tuple[tuple[Kernel, int], ...]
    multiprocessors: int

    @functools.cached_property
    def _functions(self) -> list[Function]:
        return [write_function(kernel, self.multiprocessors) for kernel, _ in self.members]

    @property
    def blocks(self) -> int:
        pairs = zip(self._functions, self.members, strict=True)
        return sum(function.blocks * calls for function, (_, calls) in pairs)

    @property
    def shared_bytes(self) -> int:
        return max(function.shared_bytes for function in self._functions)

    def write(self, name: str) -> str:
        branches, first_block, first_slot = [], 0, 0
        for function, (kernel, calls) in zip(self._functions, self.members, strict=True):
            stop = first_block + function.blocks * calls
            index = f"(blockIdx.x - {first_block})"
            call = f"{index} / {function.blocks}" if calls > 1 else "0"
            branches += [
                f"if (blockIdx.x < {stop}) {{",
                f"const u32 block = {index}{f' % {function.blocks}' if calls > 1 else ''};",
                f"char* const* slots = call.slots + {first_slot} + {call} * {len(kernel.slots)};",
                function.body,
                "return;\n}",
            ]
            first_block, first_slot = stop, first_slot + len(kernel.slots) * calls
        opening = f"PAIRED_KERNEL({name}, THREADS, Call<{first_slot}>) {{"
        # It does not release the next kernel early, whose blocks would crowd onto the few
        # multiprocessors that have room.
        return "\n".join([opening, "await_previous_kernel();", *branches, "}"])


def bundle(phase: Phase, multiprocessors: int) -> Iterator[tuple[Bundle, list[int]]]:
    """Each with its calls' addresses."""
    pending: dict[Kernel, list[Call]] = {}
    slots = 0
    for call in phase:
        if slots + len(call.addresses) > MAX_SLOTS:
            yield _bundled(pending, multiprocessors)
            pending, slots = {}, 0
        pending.setdefault(call.kernel, []).append(call)
        slots += len(call.addresses)
    if pending:
        yield _bundled(pending, multiprocessors)


def write_unit(kernels: Sequence[str], wrappers: str | None = None) -> str:
    """A translation unit. `wrappers` can stand in for those of PTX."""
    if wrappers is None:
        wrappers = (resources.files("popcnn.backends.cuda") / "kernels" / "ptx.cuh").read_text()
    folder = resources.files(__package__) / "kernels"
    headers = [(folder / f"{name}.cuh").read_text() for name in ("values", "tiles", "products")]
    return "\n".join([wrappers, f"constexpr int THREADS = {THREADS};", *headers, *kernels])


def _bundled(calls: dict[Kernel, list[Call]], multiprocessors: int) -> tuple[Bundle, list[int]]:
    members = tuple((kernel, len(same)) for kernel, same in calls.items())
    addresses = [address for same in calls.values() for call in same for address in call.addresses]
    return Bundle(members, multiprocessors), addresses
