"""Labels, preprocessing and a detector's suppression, as JSON in an ONNX model's metadata."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping

from popcnn.errors import ModelError
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import Preprocessing

_LABELS, _PREPROCESSING = "popcnn.labels", "popcnn.preprocessing"
_DISTANCE_POWER = "popcnn.distance_power"


def metadata_of(network: Network) -> dict[str, str]:
    preprocessing = network.preprocessing and dataclasses.asdict(network.preprocessing)
    entries = {
        _LABELS: network.labels,
        _PREPROCESSING: preprocessing,
        _DISTANCE_POWER: network.distance_power,
    }
    return {key: json.dumps(value) for key, value in entries.items() if value is not None}


def with_metadata(network: Network, metadata: Mapping[str, str]) -> Network:
    """The inverse of `metadata_of`."""
    try:
        if _PREPROCESSING in metadata:
            preprocessing = Preprocessing.from_arguments(**json.loads(metadata[_PREPROCESSING]))
            network = dataclasses.replace(network, preprocessing=preprocessing)
        if _DISTANCE_POWER in metadata and network.heads:
            power = float(json.loads(metadata[_DISTANCE_POWER]))
            network = dataclasses.replace(network, distance_power=power)
        labels = tuple(map(str, json.loads(metadata.get(_LABELS, "[]"))))
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(
            f"its metadata does not suit it: {error}. "
            f"Correct or remove the entries {_PREPROCESSING}, {_LABELS} and {_DISTANCE_POWER}"
        ) from None
    # A graph that was edited may have other classes than its labels name.
    return (
        dataclasses.replace(network, labels=labels) if len(labels) == network.classes else network
    )
