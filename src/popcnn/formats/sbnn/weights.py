"""SBNN's weight file: for each layer, its weights and then one or two numbers a channel.

It is flat text of any size, so it is read and packed one block at a time.
"""

from __future__ import annotations

import codecs
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from popcnn.errors import ModelError, naming
from popcnn.formats import Progress
from popcnn.formats.sbnn.architecture import Layer
from popcnn.graph.tensor import BINARY, Array
from popcnn.graph.weights import Weights

_BLOCK_WEIGHTS = 2**18
_BLOCK_BYTES = 2**17  # with its index arrays, a block stays in the cache
_LONGEST_NUMBER = 1024
_SEPARATORS = b' \t\n\r\v\f,;"'
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))


@dataclass(frozen=True, eq=False)
class Parameters:
    filters: Weights  # (out, height, width, in)
    vectors: Mapping[str, Array]  # by the names in `Layer.vectors`


def read_parameters(
    layers: Sequence[Layer], path: Path, progress: Progress | None = None
) -> list[Parameters]:
    needed = sum((layer.fan_in + len(layer.vectors)) * layer.channels for layer in layers)
    try:
        with path.open("rb") as file, naming(path):
            stream = _NumberStream(file, progress)
            parameters = [_read_layer(layer, stream, needed) for layer in layers]
            extra = stream.count_rest()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if extra:
        commas = " A comma separates numbers: write 0.5, not 0,5." if stream.has_commas else ""
        raise ModelError(
            f"{path}: it has {needed + extra:,} numbers, but the architecture needs {needed:,}: "
            f"{extra:,} are left after the layer {layers[-1].name}.{commas} "
            f"Is it the file for this architecture?"
        )
    return parameters


def _read_layer(layer: Layer, stream: _NumberStream, needed: int) -> Parameters:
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


class _NumberStream:
    """The numbers of a text file, in order."""

    def __init__(self, file: BinaryIO, progress: Progress | None = None) -> None:
        self.taken = 0
        self.has_commas = False
        self._blocks = self._read_blocks(file, progress)
        self._rest: Array = np.empty(0, np.float32)

    def take(self, count: int) -> Array:
        """The next `count` numbers as float32, or all that are left if those are fewer."""
        parts, available = [self._rest], len(self._rest)
        while available < count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            available += len(block)
        numbers = np.concatenate(parts) if len(parts) > 1 else self._rest
        self._rest = numbers[count:]
        self.taken += min(count, available)
        return numbers[:count]

    def count_rest(self) -> int:
        return len(self._rest) + sum(map(len, self._blocks))

    def _read_blocks(self, file: BinaryIO, progress: Progress | None) -> Iterator[Array]:
        size, line = os.fstat(file.fileno()).st_size, 1
        text = file.read(len(codecs.BOM_UTF8))
        done, text, at_end = len(text), text.removeprefix(codecs.BOM_UTF8), False
        while not at_end:
            block = file.read(_BLOCK_BYTES)
            done, text, at_end = done + len(block), text + block, not block
            spaced = text.translate(_TO_SPACES)
            # The last number may go on in the next block.
            end = len(text) if at_end else spaced.rfind(b" ") + 1
            try:
                numbers = _parse(spaced[:end])
            except ValueError:
                raise _not_a_number(text, line) from None
            if len(text) - end > _LONGEST_NUMBER:
                raise _not_a_number(text, line)
            self.has_commas |= b"," in text
            line, text = line + text.count(b"\n"), text[end:]
            if progress:
                progress(done, max(size, done))  # a pipe has no size
            yield numbers


def _parse(text: bytes) -> Array:
    """The numbers in `text`, which has only spaces between them."""
    characters = np.frombuffer(b" " + text + b" ", np.uint8)
    is_space = characters == ord(" ")
    edges = np.flatnonzero(is_space[1:] != is_space[:-1])
    starts, ends = edges[::2], edges[1::2]
    if not len(starts):
        return np.empty(0, np.float32)
    # Binary weights are the same number over and over, with or without a minus sign. Checking for
    # that is many times faster than converting each number.
    negative = characters[1:].take(starts) == ord("-")
    unsigned = text[starts[0] : ends[0]].removeprefix(b"-")
    repeats = (
        unsigned[:1].isdigit()
        and (ends - starts - negative == len(unsigned)).all()
        and characters[~is_space & (characters != ord("-"))].tobytes() == unsigned * len(starts)
    )
    with np.errstate(over="ignore"):
        if repeats:
            values = np.array([unsigned, b"-" + unsigned], np.float32)
            return np.asarray(values.take(negative.view(np.uint8)))
        return np.array(text.split(), np.float32)


def _not_a_number(text: bytes, first_line: int) -> ModelError:
    def is_number(word: bytes) -> bool:
        try:
            float(word)
        except ValueError:
            return False
        return True

    words = list(re.finditer(rb"[^ ]+", text.translate(_TO_SPACES)))
    word = next((word for word in words if not is_number(word[0])), words[-1])
    line = first_line + text.count(b"\n", 0, word.start())
    return ModelError(
        f"line {line:,} has {reprlib.repr(word[0].decode(errors='replace'))}, which is not a "
        f"number. A weight file is UTF-8 text with only numbers in it, and no header"
    )
