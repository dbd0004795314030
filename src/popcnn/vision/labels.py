"""Files of class names."""

from __future__ import annotations

from pathlib import Path

from popcnn.formats.text import read_text


def read_labels(path: Path) -> list[str]:
    """One name a line. Blank lines, and spaces around a name, do not count."""
    return [name for line in read_text(path).split("\n") if (name := line.strip())]
