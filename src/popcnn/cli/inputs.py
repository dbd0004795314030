"""The input files that a command names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path


def files_in(paths: Sequence[Path]) -> Iterator[Path]:
    """The files among `paths`, and the images in the folders. Reading them reports any fault."""
    from popcnn.vision.folders import find_images

    for path in paths:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises for some names)
        yield from find_images(path) if is_folder else [path]
