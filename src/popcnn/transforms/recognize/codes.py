"""Codes: the bits or bytes that stand for a float tensor of evenly spaced values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.tensor import BINARY, UINT8, Array, Format
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.steps import is_uniform, narrowed, spread, tabulate

_ROUNDING_ERROR = 1e-6  # of the largest value: a few float32 steps


@dataclass(frozen=True, eq=False)
class Code:
    """Where the tensor `name` holds `symbols[n]`, the float tensor holds `values[n]`."""

    name: str
    symbols: range
    values: Array  # a table
    bare_sign: str | None = None  # the layer whose 0 keeps this from being bits

    @cached_property
    def line(self) -> tuple[Array, Array]:
        """In float64, the scale and offset that take a symbol to its value, or nearest to it."""
        values, symbols = self.values.astype(np.float64), self.symbols
        # Beside a value of 0 lies the very step that the source multiplied by.
        zeros = np.flatnonzero((values == 0).all(axis=1))
        first = int(zeros[0]) if len(zeros) else 0
        second = (first - 1 if first else 1) if len(zeros) else len(values) - 1
        scale = (values[second] - values[first]) / (symbols[second] - symbols[first])
        return scale, values[first] - scale * symbols[first]

    @property
    def is_even(self) -> bool:
        if not np.isfinite(self.values).all():
            return False
        scale, offset = self.line
        errors = np.abs(self.values - (np.array(self.symbols)[:, None] * scale + offset))
        return bool((errors <= _ROUNDING_ERROR * np.abs(self.values).max(axis=0)).all())

    def decoder(self, draft: Draft) -> list[ops.Operation]:
        """Steps from the symbols to floats."""
        tensor, (scale, offset) = draft.types[self.name], self.line
        scales, offsets = spread(scale, tensor.channels), spread(offset, tensor.channels)
        if tensor.format == BINARY:
            is_plain = (scale == 1).all() and not offset.any()
            return [ops.AsFloat()] if is_plain else [ops.AsFloat(), ops.Affine(scales, offsets)]
        if scale.all():
            return [ops.Normalize(spread(-offset / scale, tensor.channels), scales)]
        return [ops.Affine(scales, offsets)]

    def decodes_exactly(self, draft: Draft) -> bool:
        table = np.array(self.symbols, np.float32)[:, None]
        for step in self.decoder(draft):
            table = tabulate(step, table)
        return bool((table == self.values).all())


def code_after_move(draft: Draft, node: Node, codes: list[Code]) -> Code | None:
    """The code of a pool's or of glue's result: the same operation on its operands' codes."""
    code, move = codes[0], node.operation
    values = _moved_values(move, codes)
    if values is None:
        return None
    source = draft.types[code.name]
    wanted, names = f"{node.name}.{_suffix(source.format)}", [x.name for x in codes]
    is_direct = isinstance(move, ops.MaxPool) or (
        source.format == UINT8 and not isinstance(move, ops.Resample)
    )
    if is_direct:
        return replace(code, name=draft.add(wanted, move, *names), values=values)
    floats = [draft.add(f"{name}.floats", ops.AsFloat(), name) for name in names]
    moved = draft.add(f"{node.name}.moved", move, *floats)
    narrow: ops.Operation = ops.Quantize(1.0, 0)
    if source.format == BINARY:
        narrow = ops.Threshold(spread(0, draft.types[moved].channels))
    return replace(code, name=draft.add(wanted, narrow, moved), values=values)


def _moved_values(move: ops.Operation, codes: list[Code]) -> Array | None:
    code = codes[0]
    uniform, rises = is_uniform(code.values), bool((code.line[0] >= 0).all())
    match move:
        case ops.MaxPool() if rises:
            return code.values
        case ops.Upsample():
            return code.values
        case ops.Slice(start, stop):
            return narrowed(code.values if uniform else code.values[:, start:stop])
        case ops.Rearrange() if uniform:
            return narrowed(code.values)
        case ops.Resample(_, positions, None) if uniform and rises and positions.min() >= 0:
            return narrowed(code.values)
        case ops.Concatenate() if uniform:
            same = (
                x.symbols == code.symbols and (x.values == code.values[:, :1]).all() for x in codes
            )
            return narrowed(code.values) if all(same) else None
    return None


def _suffix(kind: Format) -> str:
    return "bits" if kind == BINARY else "bytes"
