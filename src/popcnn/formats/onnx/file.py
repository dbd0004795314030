"""An ONNX file: its messages, external data and functions, and popcnn's entries in its metadata."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import external_data_helper, helper, inliner, numpy_helper

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats import DAMAGED_GZIP, read_unpacked
from popcnn.formats.onnx.budget import budget, require_size
from popcnn.formats.onnx.ultralytics import exported_extent, with_head_and_labels
from popcnn.graph.families import Family
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import Array

OLDEST_OPSET = 7
_LABELS, _PREPROCESSING = "popcnn.labels", "popcnn.preprocessing"
_DISTANCE_POWER, _FAMILY = "popcnn.distance_power", "popcnn.family"


def read_onnx(path: Path) -> onnx.ModelProto:
    """Reads a file, gzipped or not, with its external data."""
    model = _parse(path)
    _load_external_data(_tensors(model, path), path)
    return model


def external_files(path: Path) -> set[Path]:
    """The files that a model names for its external data. None of them is opened."""
    try:
        entries = [x for tensor in _tensors(_parse(path), path) for x in tensor.external_data]
    except ModelError:  # loading the model reports it
        return set()
    locations = (entry.value for entry in entries if entry.key == "location")
    return {path.parent / name for name in locations if isinstance(name, str)}  # else not UTF-8


def find_data_files(path: Path) -> dict[str, Path]:
    """The files that `read_onnx` opens for external data, by the names that the model has."""
    tensors = filter(external_data_helper.uses_external_data, _tensors(_parse(path), path))
    names = {
        {x.key: x.value for x in tensor.external_data}.get("location", "") for tensor in tensors
    }
    return {name: _find_data_file(name, path, f"{path} names {name!r}") for name in names}


def _parse(path: Path) -> onnx.ModelProto:
    try:
        content = read_unpacked(path, ModelError, limits.ONNX_BYTES)
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
        if not model.graph.output:
            raise DecodeError("it holds no graph")
    except (DecodeError, *DAMAGED_GZIP) as error:
        raise ModelError(
            f"{path} is truncated, or is not an ONNX model ({error}). Copy or export it again"
        ) from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    return model


def _tensors(message: Message, path: Path, depth: int = 0) -> Iterator[onnx.TensorProto]:
    """Those in every field, even unused ones: `check` gives the whole model to another runtime."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        if isinstance(message, onnx.GraphProto):
            depth += 1
            limits.NESTING.require(depth, f"{path}: the graph {message.name!r}")
        for field, value in message.ListFields():
            if field.message_type:
                for inner in [value] if isinstance(value, Message) else value:
                    yield from _tensors(inner, path, depth)


def _load_external_data(tensors: Iterable[onnx.TensorProto], model: Path) -> None:
    """Every tensor is loaded here, so that no other library opens a path from the file."""
    sizes: dict[Path, int] = {}
    total = 0
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        what = f"{model}: the weights {tensor.name!r} are in {location!r}"
        try:
            source = _find_data_file(location, model, what)
            size = sizes.setdefault(source, source.stat().st_size)
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if not 0 <= offset <= offset + length <= size:
                raise ModelError(
                    f"{what}, from byte {offset:,} to {offset + length:,}, but it has {size:,} "
                    f"bytes. Copy that file again"
                )
            limits.ONNX_BYTES.require(length, f"{model}: the tensor {tensor.name!r}")
            total += length  # any number of tensors may name the same bytes
            if total > limits.UNPACKED_BYTES.most:
                limit = limits.UNPACKED_BYTES.for_file(sum(sizes.values()))
                limit.require(total, f"{model}: with {tensor.name!r}, its external data")
            with source.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
        except ModelError:
            raise
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"{what}, which cannot be read: {error}") from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _find_data_file(location: str, model: Path, what: str) -> Path:
    source = (model.parent / location).resolve()
    # In a download cache both files are links, so the folder of the link's target counts too.
    folders = (model.parent.resolve(), model.resolve().parent)
    if not any(source.is_relative_to(folder) for folder in folders):
        raise ModelError(f"{what}, outside the model's folder. Save the model again")
    if not source.is_file():
        fault = "is not a plain file" if source.exists() else "is missing"
        raise ModelError(f"{what}, which {fault}. Copy that file beside the model")
    return source


# The opset, and local functions


def opset_of(model: onnx.ModelProto) -> int:
    newest: int = onnx.defs.onnx_opset_version()
    opset = next((int(x.version) for x in model.opset_import if not domain_of(x)), newest)
    if opset < OLDEST_OPSET and any(_changed_since(opset, node) for node in model.graph.node):
        raise ModelError(
            f"it has opset {opset}, and popcnn reads opset {OLDEST_OPSET} onwards. "
            f"Convert it with onnx.version_converter"
        )
    return min(max(opset, OLDEST_OPSET), newest)


def _changed_since(opset: int, node: onnx.NodeProto) -> bool:
    is_plain = not domain_of(node) and onnx.defs.has(node.op_type, OLDEST_OPSET)
    return is_plain and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset


def with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        subject = "with its functions inlined, it" if model.functions else "it"
        limits.ONNX_NODES.require(_inlined_total(model, lambda _: 1), subject)
        if not model.functions:
            return model
        _require_small_inlined(model, subject)
        return inliner.inline_local_functions(model)
    except RecursionError:
        raise ModelError("one of its functions calls itself. Export it again") from None
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"its functions cannot be inlined ({error})") from None


def _require_small_inlined(model: onnx.ModelProto, subject: str) -> None:
    stored = [x.ByteSize() for x in (*model.graph.node, *model.functions)]
    largest = max(stored)

    def size(node: onnx.NodeProto) -> int:
        borrowed = [entry for entry in node.attribute if entry.ref_attr_name]
        if any(entry.type in (entry.GRAPH, entry.GRAPHS) for entry in borrowed):
            raise ModelError("one of its functions takes a graph. Inline it with onnx.inliner")
        # What a caller passes in is no larger than the largest thing that is stored.
        bulky = sum(entry.type not in (entry.INT, entry.FLOAT) for entry in borrowed)
        return int(node.ByteSize() + bulky * largest)

    limits.UNPACKED_BYTES.for_file(sum(stored)).require(_inlined_total(model, size), subject)


def _inlined_total(model: onnx.ModelProto, measure: Callable[[onnx.NodeProto], int]) -> int:
    """The sum of `measure` over the nodes that inlining would give, without making them."""
    bodies = {(x.domain, x.name, x.overload): x.node for x in model.functions}

    @functools.cache
    def of_body(key: tuple[str, str, str]) -> int:
        return total(bodies[key])

    def of_node(node: onnx.NodeProto) -> int:
        key = (node.domain, node.op_type, node.overload)
        own = of_body(key) if key in bodies else measure(node)
        return own + sum(total(graph.node) for graph in subgraphs_of(node))

    def total(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(map(of_node, nodes))

    return total(model.graph.node)


# From messages to Python values


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    require_size(tensor.dims)
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = array_of(tensor.values), array_of(tensor.indices)
        budget().constants.add(math.prod(tensor.dims) * values.itemsize)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.put(
            np.ravel_multi_index(places.T, dense.shape) if places.ndim > 1 else places, values
        )
        return dense
    if external_data_helper.uses_external_data(tensor):
        raise ModelError(f"the external data of {tensor.name!r} is not loaded. Load it by its path")
    try:
        array = numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"the constant {tensor.name!r} is damaged ({error}). Export the model again"
        ) from None
    budget().grow(array.nbytes)
    return array


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: _decoded(helper.get_attribute_value(entry)) for entry in node.attribute}


def _decoded(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return array_of(value)
    return [_decoded(item) for item in value] if isinstance(value, list) else value


def number_type(code: int) -> np.dtype[Any]:
    """The NumPy type for one of ONNX's, if float32 can stand in for it."""
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code)) if code else np.dtype(object)
    if dtype.kind not in "biuf" or dtype.type.__module__ != "numpy":
        raise ModelError(
            f"popcnn has no {onnx.TensorProto.DataType.Name(code).lower()} tensors. "
            f"Export the model in float32"
        )
    return dtype


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older files list their constants among the inputs too."""
    constants = {x.name for x in graph.initializer}
    constants |= {x.values.name for x in graph.sparse_initializer}
    return [x for x in graph.input if x.name not in constants]


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [entry.g for entry in node.attribute if entry.HasField("g")]


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def name_of(node: onnx.NodeProto) -> str:
    """Nodes need no name, and then go by their first output's."""
    return str(node.name or next(iter(node.output), ""))


# Labels, preprocessing, and a detector's family and suppression, as JSON in the metadata


def metadata_of(network: Network) -> dict[str, str]:
    preprocessing = network.preprocessing and asdict(network.preprocessing)
    entries = {
        _LABELS: network.labels,
        _PREPROCESSING: preprocessing,
        _DISTANCE_POWER: network.distance_power,
        _FAMILY: network.family and asdict(network.family),
    }
    return {key: json.dumps(value) for key, value in entries.items() if value is not None}


def metadata_in(model: onnx.ModelProto) -> dict[str, str]:
    """Protobuf gives bytes for a value that is not UTF-8."""
    return {x.key: x.value for x in model.metadata_props if isinstance(x.value, str)}


def exported_shape(model: onnx.ModelProto) -> tuple[int, ...] | None:
    """For an image input of any size, the shape that the metadata names."""
    if not model.graph.input or not (extent := exported_extent(metadata_in(model))):
        return None
    lengths = [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim]
    return (lengths[1], *extent) if lengths[2:] == [0, 0] and lengths[1] else None


def with_metadata(network: Network, model: onnx.ModelProto) -> Network:
    """The inverse of `metadata_of`. It reads Ultralytics' entries too."""
    metadata = metadata_in(model)
    try:
        if _PREPROCESSING in metadata:
            preprocessing = Preprocessing.from_arguments(**json.loads(metadata[_PREPROCESSING]))
            network = replace(network, preprocessing=preprocessing)
        if _FAMILY in metadata:
            entry = dict(json.loads(metadata[_FAMILY]))
            family = Family(str(entry.get("name")), int(entry.get("classes", 0)))
            with contextlib.suppress(ModelError):  # a graph that was edited has other outputs
                network = replace(network, family=family)
        if _DISTANCE_POWER in metadata and network.heads:
            power = float(json.loads(metadata[_DISTANCE_POWER]))
            network = replace(network, distance_power=power)
        labels = tuple(map(str, json.loads(metadata.get(_LABELS, "[]"))))
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(
            f"its metadata does not suit it: {error}. "
            f"Correct or remove the entries {_PREPROCESSING}, {_LABELS}, {_FAMILY} and "
            f"{_DISTANCE_POWER}"
        ) from None
    if not network.heads:
        network = with_head_and_labels(network, metadata)
    # A graph that was edited may have other classes than its labels name.
    is_suited = labels and network.classes in (0, len(labels))
    return replace(network, labels=labels) if is_suited else network
