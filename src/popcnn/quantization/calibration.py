"""Runs the float model on examples, and keeps a few numbers a channel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from popcnn.errors import InputError, ModelError
from popcnn.graph.graph import Node
from popcnn.graph.network import Network
from popcnn.graph.operations import AsFloat
from popcnn.model import Model
from popcnn.passes.drop_identities import drop_identities
from popcnn.passes.drop_unused import drop_unused
from popcnn.quantization.rewriting import rewrite
from popcnn.quantization.selection import select, watched_tensors
from popcnn.quantization.statistics import Statistics

MAX_NOISE = 0.04
_VALUES_AT_ONCE = 2**23


@dataclass(frozen=True)
class Quantized:
    """What `quantize` made, and of what."""

    model: Model
    inputs: int  # how many it was calibrated on
    int8_layers: tuple[str, ...]
    float_layers: Mapping[str, str]  # with the reason for each
    unreadable: tuple[str, ...]  # a message for each image that was left out


class Calibration:
    def __init__(self, model: Model, device: str, threads: int | None, max_noise: float) -> None:
        if not 0 <= max_noise <= 1:
            raise InputError(f"the most noise is a share from 0 to 1, not {max_noise}")
        self._network, self._max_noise = model._network, max_noise
        self._graph = graph = drop_unused(drop_identities(self._network.graph))
        self._statistics = {name: Statistics() for name in watched_tensors(graph)}
        if not self._statistics:
            raise ModelError("the model has no float32 layers or shortcuts to turn into int8")
        # An engine returns only what layers give, so the inputs get a layer each.
        copies = {name: graph.unused_name(f"{name}.copy") for name in graph.inputs}
        nodes = (*(Node(copy, AsFloat(), (name,)) for name, copy in copies.items()), *graph.nodes)
        outputs = tuple(copies.get(name, name) for name in self._statistics)
        watching = Network(
            replace(graph, nodes=nodes, outputs=outputs), self._network.preprocessing
        )
        self._engine = Model(watching).compile(device, threads)
        self._batch = max(_VALUES_AT_ONCE // sum(graph.types[x].size for x in self._statistics), 1)
        self._inputs = 0

    def observe(self, *batches: Any) -> None:
        """Takes what an engine takes, on the host. A batch that is refused leaves no trace."""
        arrays = [np.atleast_1d(batch) for batch in batches]
        if len({len(array) for array in arrays}) != 1:
            raise InputError("calibration needs a batch of one length for each input of the model")
        self._engine(*(array[:0] for array in arrays))  # checks the shapes of empty batches too
        seen = dict(self._statistics)
        for start in range(0, len(arrays[0]), self._batch):
            results = self._engine(*(array[start : start + self._batch] for array in arrays))
            for name, values in zip(seen, results if len(seen) > 1 else [results], strict=True):
                seen[name] = seen[name].including(values)
                if not np.isfinite([seen[name].low, seen[name].high]).all():
                    raise InputError(
                        f"{name!r} holds NaN or infinity, so it has no range. "
                        f"Calibrate on inputs like those that the model will get"
                    )
        self._statistics = seen
        self._inputs += len(arrays[0])

    def finish(self, unreadable: Sequence[str] = ()) -> Quantized:
        if not self._inputs:
            advice = unreadable[0] if unreadable else "Give images like those the model will get"
            raise InputError(f"there was no input to calibrate on. {advice}")
        selection = select(self._graph, self._statistics, self._max_noise)
        graph = rewrite(self._graph, selection, self._statistics)
        return Quantized(
            Model(replace(self._network, graph=graph)),
            self._inputs,
            tuple(name.removesuffix(".sums") for name in selection.products),
            {name.removesuffix(".sums"): why for name, why in selection.reasons.items()},
            tuple(unreadable),
        )
