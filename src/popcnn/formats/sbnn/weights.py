"""SBNN's weight file: for each layer, its weights and then one or two numbers a channel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats import Progress
from popcnn.formats.sbnn.architecture import Layer
from popcnn.formats.sbnn.flat_text import NumberStream
from popcnn.graph.tensor import BINARY, Array
from popcnn.graph.weights import Weights

_BLOCK_WEIGHTS = 2**18


@dataclass(frozen=True, eq=False)
class Parameters:
    filters: Weights  # (out, height, width, in)
    vectors: Mapping[str, Array]  # by the names in `Layer.vectors`


def read_parameters(
    layers: Sequence[Layer], path: Path, progress: Progress | None = None
) -> list[Parameters]:
    try:
        with path.open("rb") as file:
            return _read_layers(layers, NumberStream(file, progress))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def pack_filters(layer: Layer, take_rows: Callable[[slice], Array]) -> Weights:
    """Filters from weights in the file's order, (fan-in, out), which it asks for in order.

    Only a block of rows is ever held at more than one bit a weight.
    """
    columns = [
        np.packbits(np.ascontiguousarray((take_rows(rows) >= 0).T), axis=1, bitorder="little")
        for rows in _blocks(layer.fan_in, layer.channels)
    ]
    by_filter = np.concatenate(columns, axis=1)  # each row is filled up to a whole byte
    packed = [
        np.packbits(
            np.unpackbits(by_filter[filters], axis=1, count=layer.fan_in, bitorder="little"),
            bitorder="little",
        )
        for filters in _blocks(layer.channels, layer.fan_in)
    ]
    return Weights(BINARY, (layer.channels, *layer.filter_shape), np.concatenate(packed))


def _blocks(count: int, width: int) -> Iterator[slice]:
    """Slices of `count` rows. All but the last hold a multiple of 8, so that bytes line up."""
    step = max(_BLOCK_WEIGHTS // width // 8, 1) * 8
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _read_layers(layers: Sequence[Layer], stream: NumberStream) -> list[Parameters]:
    needed = _count_numbers(layers)
    parameters = [_read_layer(layer, stream, needed) for layer in layers]
    if extra := stream.count_rest():
        commas = " A comma separates numbers: write 0.5, not 0,5." if stream.has_commas else ""
        raise ModelError(
            f"it has {needed + extra:,} numbers, but the architecture needs {needed:,}: "
            f"{extra:,} are left after the layer {layers[-1].name}.{commas} "
            f"Is it the file for this architecture?"
        )
    return parameters


def _read_layer(layer: Layer, stream: NumberStream, needed: int) -> Parameters:
    def take(rows: int, what: str) -> Array:
        numbers = stream.take(rows * layer.channels)
        if len(numbers) < rows * layer.channels:
            raise ModelError(
                f"it has {stream.taken:,} numbers, but the architecture needs {needed:,}: it ends "
                f"in the {what} of the layer {layer.name}. Is it the file for this architecture?"
            )
        bad = np.isnan(numbers) if what in ("weights", "thresholds") else ~np.isfinite(numbers)
        if bad.any():
            index = int(bad.argmax())
            raise ModelError(
                f"number {stream.taken - len(numbers) + index + 1:,}, in the {what} of the layer "
                f"{layer.name}, is {numbers[index]}. Did training diverge?"
            )
        return numbers.reshape(rows, layer.channels)

    filters = pack_filters(layer, lambda rows: take(rows.stop - rows.start, "weights"))
    return Parameters(filters, {what: take(1, what)[0].copy() for what in layer.vectors})


def _count_numbers(layers: Iterable[Layer]) -> int:
    return sum((layer.fan_in + len(layer.vectors)) * layer.channels for layer in layers)
