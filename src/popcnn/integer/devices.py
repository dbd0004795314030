"""From a device's name to the runner of a trainer's steps."""

from __future__ import annotations

from popcnn.errors import InputError
from popcnn.integer.compiled import CompiledRunner
from popcnn.integer.feed import Feed
from popcnn.integer.program.machine import Machine
from popcnn.integer.reference.runner import ReferenceRunner
from popcnn.integer.runner import Runner
from popcnn.integer.state import State
from popcnn.integer.wiring import Wiring
from popcnn.runtime.devices import Device, choose_device


def open_runner(
    wiring: Wiring, feed: Feed, like: State, name: str, threads: int | None, distributed: bool
) -> Runner:
    device = choose_device(name, threads)
    if device.kind == "reference":
        if distributed:
            raise InputError("the reference runs in one process. Use the device cpu or cuda")
        return ReferenceRunner(wiring, feed)
    machine = _open_machine(device, threads)
    if not distributed:
        return CompiledRunner(wiring, feed, like, machine, None)
    from popcnn.integer.workers import Workers

    return CompiledRunner(wiring, feed, like, machine, Workers(machine))


def _open_machine(device: Device, threads: int | None) -> Machine:
    if device.kind == "cpu":
        from popcnn.integer.cpu.machine import CpuMachine

        return CpuMachine(threads)
    from popcnn.integer.cuda.machine import CudaMachine

    return CudaMachine(device.index)
