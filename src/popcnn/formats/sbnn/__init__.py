"""SBNN networks: an architecture in TOML, and weights as flat text."""

from __future__ import annotations

from pathlib import Path

from popcnn.errors import naming
from popcnn.formats import Progress
from popcnn.formats.sbnn.assembly import assemble
from popcnn.formats.sbnn.toml_file import read_architecture
from popcnn.formats.sbnn.weights import read_parameters
from popcnn.graph.network import Network

# The six networks of the SBNN paper (Li et al., SC'19).
NAMED_NETWORKS = {
    path.stem: path for path in sorted(Path(__file__).with_name("networks").glob("*.toml"))
}


def read_sbnn(toml: Path, weights: Path, progress: Progress | None = None) -> Network:
    architecture = read_architecture(toml)
    parameters = read_parameters(architecture.layers, weights, progress)
    with naming(toml):
        return assemble(architecture, parameters)
