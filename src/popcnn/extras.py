"""What to tell someone who lacks an optional dependency."""

from __future__ import annotations

import importlib.util
import re

from popcnn.errors import PopcnnError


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
