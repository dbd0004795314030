"""Writes a network as an object file and its C header, or as a WebAssembly module."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from popcnn.backends.cpu.export.header import identifier, write_header
from popcnn.backends.cpu.export.object_file import compile_object
from popcnn.backends.cpu.export.platforms import NATIVE, WASM, native_platform, platform_named
from popcnn.backends.cpu.export.wasm_module import standalone_module
from popcnn.backends.cpu.runtime.host import host_target
from popcnn.backends.forking import compiling
from popcnn.errors import InputError
from popcnn.files import (
    EXPORT_SUFFIXES,
    replacing,
    reporting_failure,
    require_folder_for,
    require_replaceable,
    write_atomically,
)
from popcnn.graph.network import Network
from popcnn.limits import reporting_memory
from popcnn.plan.summary import Summary


@dataclass(frozen=True)
class Export:
    """What `Model.export` wrote, and what a program needs in order to run it."""

    path: Path
    header: Path | None  # a WebAssembly module describes itself
    target: str
    flash_bytes: int  # code and weights
    workspace_bytes: int
    stack_bytes: int | None  # counted only for a microcontroller
    ram_bytes: int  # those two, the inputs and the outputs
    summary: Summary


def export_object(network: Network, path: Path, target: str | None) -> Export:
    if path.suffix.lower() not in EXPORT_SUFFIXES:
        raise InputError(
            f"cannot write {path}: an export ends in {' or '.join(EXPORT_SUFFIXES)}. "
            f"model.save writes .popcnn files, and the command popcnn export also .onnx"
        )
    is_module = path.suffix.lower() == ".wasm"
    target = (WASM if is_module else NATIVE) if target is None else str(target).strip().lower()
    platform = native_platform(host_target()) if target == NATIVE else platform_named(target)
    if is_module and target != WASM:
        raise InputError(f"cannot write {path} for {target}: name an object file, such as net.o")
    name, header = ("net", None) if is_module else (identifier(path.stem), path.with_suffix(".h"))
    require_folder_for(path)
    require_replaceable([path, header] if header else [path], [], overwrite=True)
    with compiling(), reporting_memory("compile the model"):
        code = compile_object(network, name, platform)
    if header:
        text = write_header(network, name, platform.needs, code.workspace_bytes, code.stack_bytes)
        contents = {path: code.content, header: text.encode()}
    else:
        contents = {path: standalone_module(network, code)}
    # No file is replaced until all are whole: an old header would give a wrong workspace.
    with reporting_failure(path), ExitStack() as replacements:
        for file, content in contents.items():
            write_atomically(replacements.enter_context(replacing(file)), content)
    ram = code.workspace_bytes + (code.stack_bytes or 0) + code.array_bytes
    sizes = code.flash_bytes, code.workspace_bytes, code.stack_bytes, ram
    return Export(path, header, target, *sizes, code.summary)
