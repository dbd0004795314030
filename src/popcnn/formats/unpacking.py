"""Reading a file that may be gzipped. Deflate can turn a megabyte into a gigabyte."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path

from popcnn import limits
from popcnn.errors import PopcnnError

DAMAGED_GZIP = (EOFError, gzip.BadGzipFile, zlib.error)
_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 2**24


def read_unpacked(path: Path, error: type[PopcnnError], limit: limits.Limit | None = None) -> bytes:
    size = path.stat().st_size
    bounds = [limits.UNPACKED_BYTES.for_file(size), *filter(None, [limit])]
    pieces, length = [], 0
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        while piece := stream.read(_PIECE_BYTES):
            pieces.append(piece)
            length += len(piece)
            for bound in bounds:
                bound.require(max(length, size), str(path), error)
    return b"".join(pieces)
