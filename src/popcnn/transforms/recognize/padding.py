"""Constant pads, and the windows that take them in."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph.operations import Operation, Resample
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import TensorType
from popcnn.graph.window import MAX_REACH, Pair, Window
from popcnn.transforms.recognize.draft import Draft


def margins(operation: Operation | None, source: TensorType) -> Pair | None:
    """How much it adds before and after, if it only pads rows or columns with a constant."""
    if not isinstance(operation, Resample) or operation.weights is not None:
        return None
    if operation.axis == 0 or operation.positions.shape[1] != 1:
        return None
    positions, length = operation.positions[:, 0], source.shape[operation.axis]
    before = int((positions != OUTSIDE).argmax())
    after = len(positions) - before - length
    if after < 0:
        return None
    padded = np.pad(np.arange(length), (before, after), constant_values=OUTSIDE)
    return (before, after) if np.array_equal(positions, padded) else None


def is_padded(window: Window | None) -> bool:
    return window is not None and any(window.pad_before + window.pad_after)


def behind_pads(
    draft: Draft, source: str, window: Window | None
) -> tuple[str, Window | None, float]:
    """The map before the pads that a window can take in, that window, and what it pads with."""
    fill = 0.0
    while window and (node := draft.nodes.get(source)) and isinstance(node.operation, Resample):
        pad, added = node.operation, margins(node.operation, draft.types[node.operands[0]])
        if added is None or (is_padded(window) and pad.fill != fill):
            break
        before, after = (
            (old[0] + more, old[1]) if pad.axis == 1 else (old[0], old[1] + more)
            for old, more in zip((window.pad_before, window.pad_after), added, strict=True)
        )
        if max(before + after) >= MAX_REACH:
            break
        window = replace(window, pad_before=before, pad_after=after)
        source, fill = node.operands[0], pad.fill
    return source, window, fill
