"""ONNX and TFLite files' networks in the cache, since an import is the longest part of a start.

An entry is a `.popcnn` file. Its header has the places and digests of any external data.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from popcnn import errors
from popcnn.backends import cache
from popcnn.formats.readers import is_onnx
from popcnn.graph.file import network_bytes, network_from_bytes
from popcnn.graph.network import Network
from popcnn.source_digest import has_changed

_CLOCK_LAG_NANOSECONDS = 50_000_000  # a file's time is that of the system's last tick
_PIECE_BYTES = 2**20


def cached_import(path: Path, options: object, import_file: Callable[[], Network]) -> Network:
    """What `import_file` gives. `options` is all that shapes the result, beside the files."""
    started, warnings = time.time_ns() - _CLOCK_LAG_NANOSECONDS, errors.model_warnings
    key = None
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # the importer explains these
        key = _key(path, options)
        if key and (network := _read(key, path)):
            return network

    network = import_file()
    if key and errors.model_warnings == warnings:  # every load must repeat a warning
        with contextlib.suppress(MemoryError, OSError, errors.ModelError, SafetensorError):
            _write(key, path, network, started)
    return network


def _key(path: Path, options: object) -> str | None:
    onnx = installation_of("onnx")  # the package that folds constants
    if not (onnx and (digest := _digest(path))):
        return None
    return cache.versioned_key(digest, repr(options), onnx)


def installation_of(package: str) -> tuple[str, int] | None:
    """It changes with an upgrade. Importing a package, or asking for its version, is slow."""
    spec = importlib.util.find_spec(package)
    return (spec.origin, Path(spec.origin).stat().st_mtime_ns) if spec and spec.origin else None


def _read(key: str, path: Path) -> Network | None:
    if not (entry := cache.read_data(key)):
        return None
    (places, digests), (content,) = entry
    # These come first, so that no file is opened but those that the importer has accepted.
    if any(str((path.parent / name).resolve()) != place for name, place in places.items()):
        return None
    if any(_digest(Path(place)) != digest for place, digest in digests.items()):
        return None
    return network_from_bytes(bytes(content))


def _write(key: str, path: Path, network: Network, started: int) -> None:
    from popcnn.formats.onnx.file import find_data_files

    files = find_data_files(path) if is_onnx(path) else {}
    digests = {str(file): _digest(file) for file in set(files.values())}
    # A file that has changed may not have had its digest when it was imported.
    if all(digests.values()) and not any(has_changed(x, started) for x in (path, *files.values())):
        places = {name: str(file) for name, file in files.items()}
        cache.write_data(key, [places, digests], [network_bytes(network)])


def _digest(path: Path) -> str | None:
    """None unless it is a plain file that could fit in the cache."""
    if not path.is_file() or path.stat().st_size >= cache.MOST_BYTES:
        return None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()
