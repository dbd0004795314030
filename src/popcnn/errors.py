"""The errors that popcnn raises on purpose. Each says what was found, where, and what to do."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import warnings
from collections.abc import Iterator, Sequence

_MOST_LISTED = 5
model_warnings = 0  # how many `warn_about_model` has given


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


def listed(items: Sequence[str]) -> str:
    """For a message: the first few, and how many more there are."""
    shown, more = ", ".join(items[:_MOST_LISTED]), len(items) - _MOST_LISTED
    return f"{shown} and {more} more" if more > 0 else shown


def warn_about_model(message: str) -> None:
    """A warning while a model is imported. It is counted, so that no cache hides the next one."""
    global model_warnings
    model_warnings += 1
    warnings.warn(message, stacklevel=3)


def require_extra(extra: str, package: str, purpose: str) -> None:
    """Refuses `purpose`, such as "--plot", unless `package` can be imported."""
    if importlib.util.find_spec(package) is None:
        raise PopcnnError(f"{purpose} needs {package}. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """Names the extra's own packages, so the command works wherever popcnn itself came from."""
    from importlib import metadata

    try:
        lines = metadata.requires("popcnn") or []
    except metadata.PackageNotFoundError:  # it runs from a clone
        lines = []
    wanted = [x.partition(";")[0].strip() for x in lines if re.search(f"extra == .{extra}.$", x)]
    arguments = " ".join(f'"{requirement}"' for requirement in wanted or [f".[{extra}]"])
    return f"Install popcnn's {extra} extra with: pip install {arguments}"
