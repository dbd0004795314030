"""`load`: from a file or a name to a model."""

from __future__ import annotations

import os
from pathlib import Path

from popcnn.graph.file import read_network
from popcnn.model import Model


def load(source: str | os.PathLike[str]) -> Model:
    return Model(read_network(Path(source)))
