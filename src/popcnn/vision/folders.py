"""Finding the pictures in a folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from popcnn.vision.pictures import picture_formats


def find_pictures(
    folder: Path, on_error: Callable[[OSError], object], skipped: Path | None = None
) -> Iterator[Path]:
    """Those in subfolders too, in order of name. Hidden files and folders are left out.

    So is the subfolder `skipped`.
    """
    place = skipped and os.path.realpath(skipped)
    for parent, folders, files in os.walk(folder, onerror=on_error):
        folders[:] = [
            name for name in _visible(folders) if os.path.realpath(Path(parent, name)) != place
        ]
        paths = (Path(parent, name) for name in _visible(files))
        yield from (path for path in paths if path.suffix.lower() in picture_formats())


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))
