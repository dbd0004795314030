"""Other tools' model formats. `readers` chooses among them, and each has a package.

This module has what their readers share: bounded reads of text files and of gzipped files.
"""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Callable
from pathlib import Path

from popcnn import limits
from popcnn.errors import ModelError, PopcnnError

Progress = Callable[[int, int], object]  # bytes read so far, and in all
DAMAGED_GZIP = (EOFError, gzip.BadGzipFile, zlib.error)
_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 2**24


def read_text(path: Path) -> str:
    """A small file that a person wrote, such as an architecture or labels."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.TEXT_LENGTH.most + 1)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8") from None
    limits.TEXT_LENGTH.require(len(text), str(path))
    return text


def read_unpacked(path: Path, error: type[PopcnnError], limit: limits.Limit | None = None) -> bytes:
    """A file that may be gzipped. Deflate can turn a megabyte into a gigabyte."""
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
