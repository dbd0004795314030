"""A digest of popcnn's own source, so that one version never runs what another has cached."""

from __future__ import annotations

import functools
import os
import time

_IMPORTED = time.time_ns()  # `import popcnn` starts with this module


def source_digest() -> str | None:
    """None if the files cannot be read, or may not be those that this process has imported."""
    try:
        paths, digest = _read_source()
        return digest if paths and not any(has_changed(path, _IMPORTED) for path in paths) else None
    except OSError:
        return None


def has_changed(path: os.PathLike[str], since_ns: int) -> bool:
    status = os.stat(path)  # noqa: PTH116
    return max(status.st_mtime_ns, status.st_ctime_ns) >= since_ns  # a copy may keep an old mtime


@functools.cache
def _read_source() -> tuple[list[os.PathLike[str]], str]:
    import hashlib  # only here, since `import popcnn` needs neither
    from pathlib import Path

    paths = sorted(Path(__file__).parent.rglob("*.py"), key=str)
    digests = (hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return [*paths], hashlib.sha256(b"".join(digests)).hexdigest()
