"""`load`: from a file or a name to a model."""

from __future__ import annotations

import os
from pathlib import Path

from popcnn.errors import ModelError
from popcnn.formats.sbnn import NAMED_NETWORKS, read_sbnn
from popcnn.formats.sbnn.flat_text import Progress
from popcnn.graph.file import read_network
from popcnn.model import Model


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Reads a `.popcnn` file; or, with `weights`, an SBNN `.toml` file or a named network.

    `progress(done, total)` is called with counts of bytes while `weights` is read.
    """
    path = Path(source)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for some names)
        path = NAMED_NETWORKS.get(os.fspath(source).lower(), path)
    if not os.path.isfile(path):  # noqa: PTH113
        raise ModelError(
            f"there is no file {source}. A model is a .popcnn file, an SBNN .toml file, "
            f"or one of {', '.join(NAMED_NETWORKS)}"
        )
    if path.suffix.lower() == ".toml":
        if weights is None:
            raise ModelError(
                f"{source} is an architecture without weights. Name its weight file with "
                f"--weights, or weights= in Python"
            )
        return Model(read_sbnn(path, Path(weights), progress))
    if weights is not None:
        raise ModelError(
            f"{source} takes no weight file: only an SBNN architecture, whose name ends in .toml, "
            f"does. A .popcnn file holds its own weights"
        )
    return Model(read_network(path))
