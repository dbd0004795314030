"""The one wording for a file that could not be written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from popcnn.errors import InputError, PopcnnError, naming


@contextmanager
def reporting_failure(path: object, kind: type[PopcnnError] = InputError) -> Iterator[None]:
    """The system's error would name a temporary file, or none."""
    try:
        with naming(f"cannot write {path}"):
            yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror or error}") from None
