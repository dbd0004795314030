"""Labels and preprocessing, as JSON in an ONNX model's metadata."""

from __future__ import annotations

import dataclasses
import json

from popcnn.graph.network import Network

_LABELS, _PREPROCESSING = "popcnn.labels", "popcnn.preprocessing"


def metadata_of(network: Network) -> dict[str, str]:
    preprocessing = network.preprocessing and dataclasses.asdict(network.preprocessing)
    entries = {_LABELS: network.labels, _PREPROCESSING: preprocessing}
    return {key: json.dumps(value) for key, value in entries.items() if value}
