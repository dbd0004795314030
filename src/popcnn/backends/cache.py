"""Compiled code on disk. A cache that is damaged or cannot be written only costs a recompile.

    KEY.bin     the code of one source     | SHA-256 | code |
    KEY.data    a model's weights, as in   | length | JSON | piece 0 | piece 1 | .. | CRC-32 |
                a network or a program

Either check covers the key too. Entries are written by rename, and read into private memory, so
nothing that happens to a file later can reach the code that runs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from popcnn.backends.rounding import CACHE_LINE, round_up
from popcnn.files import write_atomically
from popcnn.graph.tensor import Array
from popcnn.source_digest import source_digest

MOST_BYTES = 2 * 2**30
_SHARE_OF_FREE_SPACE = 0.1
_BYTES_BETWEEN_TRIMS = 2**22  # on average: a trim lists the whole folder
# The folder may be one that the user keeps other files in.
_OWN_NAMES = re.compile(r"[0-9a-f]{64}\.(bin|data)|\.popcnn-[0-9a-f]{16}\.tmp")
_DIGEST_BYTES = hashlib.sha256().digest_size
_CRC_BYTES, _LENGTH_BYTES = 4, 8


def cache_folder() -> Path:
    return Path(os.environ.get("POPCNN_CACHE") or platformdirs.user_cache_dir("popcnn"))


def dump_folder() -> Path | None:
    """Where the user wants generated source, if anywhere."""
    return Path(dump) if (dump := os.environ.get("POPCNN_DUMP")) else None


def key_of(*values: object) -> str:
    """A digest of plain values, arrays, and dataclasses of them, which every process agrees on."""
    return hashlib.sha256(json.dumps(values, default=_plain).encode()).hexdigest()


def versioned_key(*values: object) -> str | None:
    """For what popcnn's own code makes of them. None if it is not known which code is running."""
    source = source_digest()
    return source and key_of(source, sys.version, np.__version__, *values)


def _plain(value: Any) -> object:
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
        return {value.dtype.str: [value.shape, digest]}
    if isinstance(value, np.generic):
        return {value.dtype.str: value.item()}
    if isinstance(value, frozenset):
        return sorted(value)
    fields = dataclasses.fields(value)  # a TypeError for anything else
    return {type(value).__name__: [getattr(value, field.name) for field in fields if field.init]}


def compile_cached(
    source: str, suffix: str, settings: Sequence[str], compile_source: Callable[[], bytes]
) -> bytes:
    """The code for `source`. `settings` is all else that shapes it: compiler, target, flags."""
    key = key_of(source, *settings)
    if dump := dump_folder():
        dump.mkdir(parents=True, exist_ok=True)
        write_atomically(dump / f"{key[:16]}{suffix}", source.encode())

    path = cache_folder() / f"{key}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(key, entry[_DIGEST_BYTES:]):
            _mark_used(path)
            return entry[_DIGEST_BYTES:]
    code = compile_source()
    _write(path, [_digest(key, code), code])
    return code


def read_data(
    key: str, allocate: Callable[[int], Array] = lambda size: np.empty(size, np.uint8)
) -> tuple[Any, list[memoryview]] | None:
    """The header and the pieces that `write_data` was given. These lie in what `allocate` gives."""
    path = cache_folder() / f"{key}.data"
    with contextlib.suppress(OSError), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= MOST_BYTES and file.readinto(entry := allocate(size).data) == size:
            content = entry[:-_CRC_BYTES]
            if entry[-_CRC_BYTES:] == _crc(key, [content]):
                _mark_used(path)
                return _header_and_pieces(content)
    return None


def write_data(key: str, header: object, pieces: Sequence[bytes | memoryview]) -> None:
    """The header is anything that JSON holds, and each piece is a flat run of bytes.

    Pieces start on cache lines, so that packed weights are used where they were read to.
    """
    text = json.dumps([header, list(map(len, pieces))]).encode()
    pieces = [len(text).to_bytes(_LENGTH_BYTES, "little") + text, *pieces]
    padded = [part for piece in pieces for part in (piece, bytes(-len(piece) % CACHE_LINE))]
    if source_digest():  # again, since modules may have been imported after the key was made
        _write(cache_folder() / f"{key}.data", [*padded, _crc(key, padded)])


def _header_and_pieces(content: memoryview) -> tuple[Any, list[memoryview]]:
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    header, lengths = json.loads(bytes(content[_LENGTH_BYTES:end]))
    pieces = []
    for length in lengths:
        start = round_up(end, CACHE_LINE)
        pieces.append(content[start : (end := start + length)])
    return header, pieces


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _crc(key: str, pieces: Sequence[bytes | memoryview]) -> bytes:
    """Packed weights are large, and this is several times as fast as a digest."""
    crc = zlib.crc32(key.encode())
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return crc.to_bytes(_CRC_BYTES, "little")


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _write(path: Path, pieces: Sequence[bytes | memoryview]) -> None:
    size = sum(map(len, pieces))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        is_due = int(path.stem, 16) % _BYTES_BETWEEN_TRIMS < size  # a key is as good as random
        if not is_due or _make_room(path.parent, size):
            write_atomically(path, *pieces, sync=False)  # the check finds what a power cut leaves


def _make_room(folder: Path, size: int) -> bool:
    """Deletes the entries that were used longest ago. False if `size` alone is too much."""
    entries = []
    for path in folder.iterdir():
        if _OWN_NAMES.fullmatch(path.name):
            with contextlib.suppress(OSError):  # another process may be deleting too
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    used = sum(length for _, length, _ in entries)
    most = min(MOST_BYTES, (shutil.disk_usage(folder).free + used) * _SHARE_OF_FREE_SPACE)
    if size > most:
        return False
    for _, length, path in sorted(entries):
        if used + size <= most:
            break
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            used -= length
    return used + size <= most
