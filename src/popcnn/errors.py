"""The errors that popcnn raises on purpose. Each says what was found, where, and what to do."""

import contextlib
from collections.abc import Iterator


class PopcnnError(Exception):
    """The base of every error that bad input or a missing device causes."""


class ModelError(PopcnnError, ValueError):
    """A model, or a file that should hold one, is unreadable or impossible."""


class InputError(PopcnnError, ValueError):
    """An array, an image or an option does not suit the model."""


class DeviceError(PopcnnError, RuntimeError):
    """The device is absent, lacks its software, or failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The host has too little memory for the task."""


@contextlib.contextmanager
def naming(place: object) -> Iterator[None]:
    """Puts a file or a layer before the message of a `ModelError`."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None
