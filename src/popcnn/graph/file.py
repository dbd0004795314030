"""The `.popcnn` file: safetensors, with the graph as JSON in its metadata. It holds no code."""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from popcnn import limits
from popcnn.errors import ModelError, naming
from popcnn.files import reporting_failure, write_atomically
from popcnn.graph.families import Family
from popcnn.graph.graph import Graph, Node
from popcnn.graph.interface import Interface
from popcnn.graph.network import Network
from popcnn.graph.operations import OPERATIONS, Conv
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.graph.upgrades import upgrade_entry, upgrade_graph

FORMAT_VERSION = 4
_METADATA_KEY = "popcnn"

# What a document of the wrong form raises on its way through a reader.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
LENGTH_BYTES = 8  # a safetensors file starts with its header's length

_type_hints = functools.cache(typing.get_type_hints)  # it evaluates each annotation's text


def write_network(network: Network, path: Path) -> None:
    content = network_bytes(network)
    with reporting_failure(path, ModelError):
        require_small_header(content, len(content))
        write_atomically(path, content)


def network_bytes(network: Network) -> bytes:
    arrays: dict[str, Array] = {}
    graph = network.graph
    content = {
        "inputs": [{"name": name, "shape": x.shape} for name, x in graph.inputs.items()],
        "nodes": [
            {
                "name": node.name,
                "operation": type(node.operation).__name__,
                "operands": node.operands,
                "fields": _encode(node.operation, arrays),
            }
            for node in graph.nodes
        ],
        "outputs": graph.outputs,
        "preprocessing": _encode(network.preprocessing, arrays),
        "labels": network.labels,
    }
    if network.interface:
        content["interface"] = _encode(network.interface, arrays)
    if network.distance_power is not None:
        content["distance_power"] = network.distance_power
    if network.family:
        content["family"] = _encode(network.family, arrays)
    if network.synsets:
        content["synsets"] = network.synsets
    # One key: safetensors orders several at random, and equal models should be equal files.
    document = {"version": FORMAT_VERSION, "crc32": _checksum(content, arrays), "network": content}
    metadata = {_METADATA_KEY: json.dumps(document, separators=(",", ":"))}
    return safetensors.numpy.save(arrays, metadata)


def network_from_bytes(content: bytes) -> Network:
    """The inverse of `network_bytes`. Files go through `read_network`, which explains faults."""
    start = LENGTH_BYTES
    header = json.loads(content[start : start + int.from_bytes(content[:start], "little")])
    return _decode_file(header["__metadata__"], safetensors.numpy.load(content))


def read_network(path: Path) -> Network:
    try:
        return _decode_file(*read_safetensors(path))
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{path} is truncated, or is not a popcnn model ({error}). Copy or convert it again"
        ) from None
    except MALFORMED as error:
        raise ModelError(
            f"{path} is damaged: its graph is malformed ({error!r}). Convert it again"
        ) from None


def _decode_file(metadata: Mapping[str, str], arrays: dict[str, Array]) -> Network:
    if _METADATA_KEY not in metadata:
        raise ModelError("it is a safetensors file, but popcnn did not write it")
    document = json.loads(metadata[_METADATA_KEY])
    if document["version"] not in range(1, FORMAT_VERSION + 1):
        raise ModelError(
            f"it has format version {document['version']!r}, and this popcnn reads "
            f"versions 1 to {FORMAT_VERSION}. Upgrade popcnn"
        )
    if document["crc32"] != _checksum(document["network"], arrays):
        raise ModelError("it is damaged: its checksum does not match. Copy or convert it again")
    content = document["network"]
    limits.OPERATIONS.require(len(content["nodes"]), "the model")
    if document["version"] == FORMAT_VERSION:
        return _decode_network(content, arrays)
    entries = [upgrade_entry(entry, arrays) for entry in content["nodes"]]
    network = _decode_network(content | {"nodes": entries}, arrays)
    return dataclasses.replace(network, graph=upgrade_graph(network.graph))


def _checksum(content: object, arrays: Mapping[str, Array]) -> int:
    checksum = zlib.crc32(json.dumps(content, separators=(",", ":")).encode())
    for key in sorted(arrays):
        checksum = zlib.crc32(arrays[key].data, checksum)
    return checksum


def _encode(value: Any, arrays: dict[str, Array]) -> Any:
    """JSON for a dataclass. Its arrays move to `arrays`, and leave their keys behind."""
    if isinstance(value, np.ndarray):
        key = str(len(arrays))
        arrays[key] = np.ascontiguousarray(value)
        return key
    if dataclasses.is_dataclass(value):
        items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        # An empty array, such as a bias that is absent, is its field's default.
        return {key: _encode(x, arrays) for key, x in items.items() if getattr(x, "size", 1)}
    if isinstance(value, tuple):
        return [_encode(item, arrays) for item in value]
    return value


def _decode(wanted: Any, value: Any, arrays: dict[str, Array]) -> Any:
    """The inverse of `_encode`, which holds `value` to the annotation `wanted`.

    An array serves once, so that a model's weights are no larger than its file.
    """
    arguments = typing.get_args(wanted)
    if wanted == Array:
        return arrays.pop(value)
    if type(None) in arguments:
        return None if value is None else _decode(arguments[0], value, arrays)
    if typing.get_origin(wanted) is tuple and isinstance(value, list):
        items = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        return tuple(_decode(*pair, arrays) for pair in zip(items, value, strict=True))
    if isinstance(wanted, type) and dataclasses.is_dataclass(wanted):
        hints = _type_hints(wanted)
        return wanted(**{key: _decode(hints[key], item, arrays) for key, item in value.items()})
    if wanted is float and type(value) is int:
        return float(value)
    if type(value) is not wanted:
        raise TypeError(f"expected {wanted}, found {type(value).__name__}")
    return value


def _decode_network(content: Mapping[str, Any], arrays: dict[str, Array]) -> Network:
    def field(entry: Mapping[str, Any], key: str, wanted: Any) -> Any:
        return _decode(wanted, entry[key], arrays)

    operations = {operation.__name__: operation for operation in OPERATIONS}
    inputs = {
        field(entry, "name", str): TensorType(FLOAT32, field(entry, "shape", tuple[int, ...]))
        for entry in content["inputs"]
    }
    nodes = []
    # Filters whose weights are all equal take no bytes for those, but others stand beside them.
    weights = limits.Tally(limits.FILE_WEIGHTS.for_file(sum(x.nbytes for x in arrays.values())))
    for entry in content["nodes"]:
        name = field(entry, "name", str)
        if entry["operation"] not in operations:
            raise ModelError(
                f"layer {name!r} has the unknown operation {entry['operation']!r}. Upgrade popcnn"
            )
        with naming(f"layer {name!r}"):
            operation = field(entry, "fields", operations[entry["operation"]])
            weights.add(operation.weights.size if isinstance(operation, Conv) else 0)
        nodes.append(Node(name, operation, field(entry, "operands", tuple[str, ...])))
    return Network(
        Graph(inputs, tuple(nodes), field(content, "outputs", tuple[str, ...])),
        field(content, "preprocessing", Preprocessing | None),
        field(content, "labels", tuple[str, ...] | None),
        _decode(Interface | None, content.get("interface"), arrays),
        _decode(float | None, content.get("distance_power"), arrays),
        from_file=True,
        family=_decode(Family | None, content.get("family"), arrays),
        synsets=_decode(tuple[str, ...] | None, content.get("synsets"), arrays),
    )


def require_small_header(start: bytes, file_size: int) -> None:
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length < file_size:  # else it is no safetensors file
        limits.HEADER_BYTES.require(length, "its header")


def read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, Array]]:
    """The metadata and the tensors."""
    with path.open("rb") as raw:
        require_small_header(raw.read(LENGTH_BYTES), path.stat().st_size)
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        # Another program's tensors may be huge, or of types that NumPy lacks.
        keys = file.keys() if any(key.startswith("popcnn") for key in metadata) else []
        return metadata, {key: file.get_tensor(key) for key in keys}
