"""Compiled code on disk. A cache that is damaged or cannot be written only costs a recompile."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from popcnn.files import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("POPCNN_CACHE") or platformdirs.user_cache_dir("popcnn"))


def compile_cached(
    source: str, suffix: str, settings: Sequence[str], compile_source: Callable[[], bytes]
) -> bytes:
    """The code for `source`. `settings` is all else that shapes it: compiler, target, flags."""
    key = hashlib.sha256(json.dumps([source, *settings]).encode()).hexdigest()
    if dump := os.environ.get("POPCNN_DUMP"):
        Path(dump).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(dump) / f"{key[:16]}{suffix}", source.encode())

    # An entry starts with a digest of its key and code: damaged code must never be run.
    path = cache_folder() / f"{key}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(key, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    code = compile_source()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _digest(key, code) + code)
    return code


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
