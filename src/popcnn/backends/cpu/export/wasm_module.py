"""Makes a WebAssembly module that a page can load, from an export's object file.

LLVM's object file is already a valid module, with its references resolved as if its data lay at
address 0. It lacks only a memory and a stack pointer, which it imports. So no linker is needed:

    memory    | weights | <- stack | inputs | outputs | boxes | workspace |

The custom section `popcnn` holds, as JSON, those addresses and what a C header would say.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from enum import IntEnum
from typing import Any

import numpy as np

from popcnn.backends.cpu.export.header import Parameter, parameters_of
from popcnn.backends.cpu.export.object_file import ObjectFile
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.rounding import divide_up, round_up
from popcnn.errors import InputError
from popcnn.graph.boxes import ROW
from popcnn.graph.network import Network

_PREAMBLE = b"\0asm\1\0\0\0"
_PAGE = _STACK_BYTES = 65536
_MOST_BYTES = 2**31  # of memory. Addresses pass through JavaScript as signed numbers
_BOXES, _BOX_BYTES = 1000, 4 * ROW

# The binary format's codes.
_MUTABLE_I32, _I32_CONST, _END = b"\x7f\x01", b"\x41", b"\x0b"
_NO_MAXIMUM, _FIRST_MEMORY = b"\x00", b"\x02\x00"


class _Section(IntEnum):
    CUSTOM, TYPE, IMPORT, FUNCTION, TABLE, MEMORY, GLOBAL, EXPORT = range(8)
    CODE, DATA = 10, 11


def standalone_module(network: Network, code: ObjectFile) -> bytes:
    """It imports nothing, and exports `memory` and the object's public functions."""
    sections = dict(_sections(code.content))
    stack_top = round_up(len(sections.get(_Section.DATA, b"")) + _STACK_BYTES, ALIGNMENT)
    description, size = _describe(network, stack_top, code.workspace_bytes)
    if size > _MOST_BYTES:
        raise InputError(
            f"the model needs {size:,} bytes of memory, and a WebAssembly module may have "
            f"{_MOST_BYTES:,}. Use a smaller input or model"
        )
    count, *exports = sections[_Section.EXPORT]
    sections |= {
        _Section.CUSTOM: _sized(b"popcnn") + json.dumps(description).encode(),
        _Section.MEMORY: b"\1" + _NO_MAXIMUM + _leb128(divide_up(size, _PAGE)),
        _Section.GLOBAL: b"\1" + _MUTABLE_I32 + _I32_CONST + _leb128(stack_top) + _END,
        _Section.EXPORT: bytes([count + 1, *exports]) + _sized(b"memory") + _FIRST_MEMORY,
    }
    kept = (kind for kind in _Section if kind in sections and kind != _Section.IMPORT)
    return _PREAMBLE + b"".join(bytes([kind]) + _sized(sections[kind]) for kind in kept)


def _describe(network: Network, start: int, workspace_bytes: int) -> tuple[dict[str, Any], int]:
    """It lays out the memory from `start` on, and also gives its end."""
    end = start

    def reserve(size: int) -> int:
        nonlocal end
        address, end = end, end + round_up(size, ALIGNMENT)
        return address

    def array(x: Parameter) -> dict[str, Any]:
        entry = {"name": x.layer, "type": x.dtype, "shape": x.shape, "size": x.size}
        if x.port and x.port.scale:
            entry |= {"scale": float(x.port.scale), "zero": int(x.port.zero)}
        return entry | {"address": reserve(x.size * np.dtype(x.dtype).itemsize)}

    inputs, outputs = (list(map(array, arrays)) for arrays in parameters_of(network))
    boxes = None
    if network.heads:
        address = reserve(_BOXES * _BOX_BYTES)
        boxes = {"address": address, "capacity": _BOXES, "iou": network.rules.iou}
    description = {
        "inputs": inputs,
        "outputs": outputs,
        "boxes": boxes,
        "workspace": reserve(workspace_bytes),
        "labels": network.labels,
        "preprocessing": network.preprocessing and asdict(network.preprocessing),
    }
    return description, end


def _sections(module: bytes) -> Iterator[tuple[int, bytes]]:
    at = len(_PREAMBLE)
    while at < len(module):
        last = next(end for end in range(at + 1, len(module)) if module[end] < 0x80)
        size = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(module[at + 1 : last + 1]))
        yield module[at], module[last + 1 : last + 1 + size]
        at = last + 1 + size


def _leb128(number: int) -> bytes:
    """With room for a sign bit, so that it may be read as signed or as unsigned."""
    *low, last = (number >> shift & 0x7F for shift in range(0, number.bit_length() + 1, 7))
    return bytes([*(digit | 0x80 for digit in low), last])


def _sized(content: bytes) -> bytes:
    return _leb128(len(content)) + content
