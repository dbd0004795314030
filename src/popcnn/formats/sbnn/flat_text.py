"""A stream of numbers from a text file of any size, read one block at a time."""

from __future__ import annotations

import codecs
import os
import re
import reprlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats import Progress
from popcnn.graph.tensor import Array

_BLOCK_BYTES = 2**17  # with its index arrays, a block stays in the cache
_LONGEST_NUMBER = 1024
_SEPARATORS = b' \t\n\r\v\f,;"'
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))


class NumberStream:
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
    # Binary weights are one spelling over and over, with or without a minus sign. Checking for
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
