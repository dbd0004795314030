"""Writes a network as an object file and its C header, for programs without Python."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from popcnn.backends.cpu.codegen.header import identifier, write_header
from popcnn.backends.cpu.codegen.object_file import compile_object
from popcnn.backends.cpu.codegen.platforms import NATIVE, native_platform, platform_named
from popcnn.backends.cpu.runtime.host import host_target
from popcnn.backends.forking import compiling
from popcnn.errors import InputError
from popcnn.files import (
    reporting_failure,
    require_folder_for,
    require_replaceable,
    temporary_beside,
    write_atomically,
)
from popcnn.graph.network import Network
from popcnn.limits import reporting_memory
from popcnn.plan.summary import Summary

SUFFIXES = (".o", ".obj")


@dataclass(frozen=True)
class Export:
    """What `Model.export` wrote, and what a program needs in order to run it."""

    path: Path
    header: Path
    target: str
    flash_bytes: int  # code and weights
    workspace_bytes: int
    stack_bytes: int | None  # counted only for a microcontroller
    ram_bytes: int  # those two, the inputs and the outputs
    summary: Summary


def export_object(network: Network, path: Path, target: str) -> Export:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write {path}: an object file ends in {' or '.join(SUFFIXES)}")
    name, header, target = (
        identifier(path.stem),
        path.with_suffix(".h"),
        str(target).strip().lower(),
    )
    platform = native_platform(host_target()) if target == NATIVE else platform_named(target)
    require_folder_for(path)
    require_replaceable([path, header], [], overwrite=True)
    with compiling(), reporting_memory("compile the model"):
        code = compile_object(network, name, platform)
    text = write_header(network, name, platform.needs, code.workspace_bytes, code.stack_bytes)
    with reporting_failure(path):
        _write_together({path: code.content, header: text.encode()})
    ram = code.workspace_bytes + (code.stack_bytes or 0) + code.array_bytes
    sizes = code.flash_bytes, code.workspace_bytes, code.stack_bytes, ram
    return Export(path, header, target, *sizes, code.summary)


def _write_together(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are whole: an old header would give a wrong workspace."""
    temporaries = {path: temporary_beside(path) for path in contents}
    try:
        for path, temporary in temporaries.items():
            write_atomically(temporary, contents[path])
        for path, temporary in temporaries.items():
            temporary.replace(path)
    finally:
        for temporary in temporaries.values():
            temporary.unlink(missing_ok=True)
