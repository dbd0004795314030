"""The input files that a command names."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from popcnn.cli.terminal import progress_bar, report_error

if TYPE_CHECKING:
    from popcnn import Model


def read_batches(
    paths: Sequence[Path], model: Model, use: Callable[[Any], object], title: str
) -> int:
    """Calls `use` with each batch, under a progress bar. Reports the bad files, and counts them."""
    from popcnn.bulk.inputs import ErrorCount, for_each_batch

    errors = ErrorCount(report_error)
    with progress_bar(title) as show:
        for_each_batch(paths, model, use, errors, show)
    return errors.count


def files_in(paths: Sequence[Path]) -> Iterator[Path]:
    """The files among `paths`, and the images in the folders. Reading them reports any fault."""
    from popcnn.vision.folders import find_images

    for path in paths:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises for some names)
        yield from find_images(path, lambda error: None) if is_folder else [path]
