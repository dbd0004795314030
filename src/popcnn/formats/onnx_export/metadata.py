"""Labels and preprocessing, as JSON in an ONNX model's metadata."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping

from popcnn.errors import ModelError
from popcnn.graph.documents import parse_json
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import Preprocessing

_LABELS, _PREPROCESSING = "popcnn.labels", "popcnn.preprocessing"


def metadata_of(network: Network) -> dict[str, str]:
    preprocessing = network.preprocessing and dataclasses.asdict(network.preprocessing)
    entries = {_LABELS: network.labels, _PREPROCESSING: preprocessing}
    return {key: json.dumps(value) for key, value in entries.items() if value}


def with_metadata(network: Network, metadata: Mapping[str, str]) -> Network:
    """The inverse of `metadata_of`."""
    try:
        if _PREPROCESSING in metadata:
            preprocessing = Preprocessing.from_arguments(**parse_json(metadata[_PREPROCESSING]))
            network = dataclasses.replace(network, preprocessing=preprocessing)
        labels = tuple(map(str, parse_json(metadata.get(_LABELS, "[]"))))
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"its metadata does not suit it: {error}. "
            f"Correct or remove the entries {_PREPROCESSING} and {_LABELS}"
        ) from None
    # A detector comes back as plain arithmetic, with no classes to name.
    return (
        dataclasses.replace(network, labels=labels) if len(labels) == network.classes else network
    )
