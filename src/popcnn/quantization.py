"""`quantize`: runs the float model on examples, and turns its layers into int8 for their ranges."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from popcnn.errors import InputError, ModelError
from popcnn.graph.graph import Graph
from popcnn.graph.network import Network
from popcnn.graph.operations import AsFloat
from popcnn.graph.rewriter import Rewriter, drop_unused
from popcnn.runtime.model import Model, network_of
from popcnn.transforms.optimize import drop_identities
from popcnn.transforms.quantize import Statistics, rewrite, select, watched_tensors

MAX_NOISE = 0.04
_VALUES_AT_ONCE = 2**23

__all__ = ["Quantized", "quantize"]


@dataclass(frozen=True)
class Quantized:
    """What `quantize` made, and of what."""

    model: Model
    inputs: int  # how many it was calibrated on
    int8_layers: tuple[str, ...]
    float_layers: Mapping[str, str]  # with the reason for each
    unreadable: tuple[str, ...]  # a message for each image that was left out


class Calibration:
    """Gathers statistics a batch at a time with `observe`. `finish` then quantises the model."""

    def __init__(self, model: Model, device: str, threads: int | None, max_noise: float) -> None:
        if not 0 <= max_noise <= 1:
            raise InputError(f"the most noise is a share from 0 to 1, not {max_noise}")
        self._network, self._max_noise = network_of(model), max_noise
        self._graph = graph = drop_identities(drop_unused(self._network.graph))
        self._statistics = {name: Statistics() for name in watched_tensors(graph)}
        if not self._statistics:
            raise ModelError("the model has no float32 layers or shortcuts to turn into int8")
        watching = Network(_with_outputs(graph, self._statistics), self._network.preprocessing)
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
            Model(replace(self._network, graph=graph, from_file=False)),
            self._inputs,
            tuple(name.removesuffix(".sums") for name in selection.convolutions),
            {name.removesuffix(".sums"): why for name, why in selection.reasons.items()},
            tuple(unreadable),
        )


def quantize(
    model: Model, inputs: Any, *, device: str = "auto", max_noise: float = MAX_NOISE
) -> Quantized:
    """Turns float layers and shortcuts into int8, for the ranges that they have on `inputs`.

    `inputs` is an image, a folder of images, a batch as an engine takes it, or an iterable of
    those. For a model with several inputs, it is an iterable of tuples of batches. A layer stays
    float32 if rounding would disturb its results by more than `max_noise` of their spread.
    """
    calibration = Calibration(model, device, None, max_noise)
    unreadable: list[str] = []
    single = isinstance(inputs, str | os.PathLike) or hasattr(inputs, "shape")
    for item in inputs if isinstance(inputs, Iterable) and not single else [inputs]:
        if isinstance(item, str | os.PathLike):
            from popcnn.bulk.inputs import for_each_batch  # which imports Pillow

            for_each_batch([Path(item)], model, calibration.observe, unreadable.append)
        else:
            calibration.observe(*item if isinstance(item, tuple) else [item])
    return calibration.finish(unreadable)


def _with_outputs(graph: Graph, names: Iterable[str]) -> Graph:
    """Only a layer can be an output, so inputs among `names` are copied."""
    rewriter = Rewriter(graph)
    rewriter.outputs = [
        rewriter.add(f"{name}.copy", AsFloat(), name) if name in graph.inputs else name
        for name in names
    ]
    return rewriter.finish()
