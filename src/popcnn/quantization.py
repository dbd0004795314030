"""`quantize`: runs the float model on examples, and turns its layers into int8 for their ranges."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from popcnn.errors import InputError, ModelError
from popcnn.formats import Progress
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph
from popcnn.graph.network import Network
from popcnn.graph.rewriter import Rewriter, ancestors, drop_unused
from popcnn.graph.tensor import Array
from popcnn.runtime.check import as_tuple
from popcnn.runtime.model import Model, network_of
from popcnn.transforms.optimize import drop_identities
from popcnn.transforms.quantize import (
    Selection,
    Statistics,
    noisy_layers,
    rewrite,
    select,
    with_switches,
)

# A classifier keeps its label by a margin. A box near a detector's threshold has none.
MAX_ERROR, MAX_CLASSIFIER_ERROR = 0.07, 0.1
_VALUES_AT_ONCE = 2**23
# The most that is kept of the calibration inputs and their results, to measure the error on.
_KEPT_INPUTS, _KEPT_VALUES = 64, 2**25
# The most inputs on which each layer's own effect is measured, and the most work for all layers.
_PROBED_INPUTS, _PROBING_WORK = 8, 4e11
_MACS_FOR_A_VALUE = 32  # that take as long as reading one from memory

_Row = Mapping[str, Array]  # tensors of one input

__all__ = ["Quantized", "quantize"]


@dataclass(frozen=True)
class Quantized:
    """What `quantize` made, and of what."""

    model: Model
    inputs: int  # how many it was calibrated on
    int8_layers: tuple[str, ...]
    float_layers: Mapping[str, str]  # with the reason for each
    unreadable: tuple[str, ...]  # a message for each image that was left out
    compared: int  # on how many of the inputs it was then compared with the float model
    error: float  # of the last layers' results, as a share of their standard deviation
    agreement: float | None  # for a classifier, the share of inputs that keep their top class


class Calibration:
    """Gathers statistics a batch at a time with `observe`. `finish` then quantises the model."""

    def __init__(
        self, model: Model, device: str, threads: int | None, max_noise: float | None
    ) -> None:
        if max_noise is not None and not 0 <= max_noise <= 1:
            raise InputError(f"the most noise is a share from 0 to 1, not {max_noise}")
        self._network, self._max_noise = network_of(model), max_noise
        self._graph = graph = drop_identities(drop_unused(self._network.graph))
        self._statistics = Statistics.empty(graph)
        if not self._statistics.moments:
            raise ModelError("the model has no float32 layers or shortcuts to turn into int8")
        self._sample = _Sample.empty(graph, device, threads)
        self._watched = list(dict.fromkeys([*self._statistics.moments, *self._sample.names]))
        watching = Network(_with_outputs(graph, self._watched), self._network.preprocessing)
        self._engine = Model(watching).compile(device, threads)
        self._batch = max(_VALUES_AT_ONCE // sum(graph.types[x].size for x in self._watched), 1)

    def observe(self, *batches: Any) -> None:
        """Takes what an engine takes, on the host. A batch that is refused leaves no trace."""
        arrays = [np.atleast_1d(batch) for batch in batches]
        if len({len(array) for array in arrays}) != 1:
            raise InputError("calibration needs a batch of one length for each input of the model")
        self._engine(*(array[:0] for array in arrays))  # checks the shapes of empty batches too
        statistics, sample = self._statistics, self._sample
        for start in range(0, len(arrays[0]), self._batch):
            results = self._engine(*(array[start : start + self._batch] for array in arrays))
            tensors = dict(zip(self._watched, results, strict=True))
            statistics, sample = statistics.including(tensors), sample.including(tensors)
            for name, moments in statistics.moments.items():
                if not np.isfinite(moments.variance).all():
                    raise InputError(
                        f"{name!r} holds NaN or infinity, so it has no range. "
                        f"Calibrate on inputs like those that the model will get"
                    )
        self._statistics, self._sample = statistics, sample

    def finish(self, unreadable: Sequence[str] = (), show: Progress | None = None) -> Quantized:
        """`show(done, total)` counts the layers whose effect is measured, if any are."""
        graph, statistics, sample = self._graph, self._statistics, self._sample
        if not sample.seen:
            advice = unreadable[0] if unreadable else "Give images like those the model will get"
            raise InputError(f"there was no input to calibrate on. {advice}")
        selection = select(graph, statistics, {})
        if self._max_noise is not None:
            noisy = noisy_layers(graph, selection, statistics, self._max_noise)
            selection = select(graph, statistics, noisy) if noisy else selection
        error, agreement = self._compare(selection)
        if self._max_noise is None and not error <= sample.max_error:
            selection = select(graph, statistics, self._harmful_layers(selection, error, show))
            error, agreement = self._compare(selection)
        int8 = replace(self._network, graph=rewrite(graph, selection, statistics), from_file=False)
        return Quantized(
            Model(int8),
            sample.seen,
            tuple(name.removesuffix(".sums") for name in selection.convolutions),
            {name.removesuffix(".sums"): why for name, why in selection.reasons.items()},
            tuple(unreadable),
            len(sample.rows),
            error,
            agreement,
        )

    def _compare(self, selection: Selection) -> tuple[float, float | None]:
        run = self._sample.compile(rewrite(self._sample.graph, selection, self._statistics))
        results = run(self._sample.rows)
        return self._sample.error(results, self._sample.rows), self._sample.agreement(results)

    def _harmful_layers(
        self, selection: Selection, error: float, show: Progress | None
    ) -> dict[str, str]:
        """As many as must stay float, of those that do the most harm for what they save."""
        sample, layers = self._sample, selection.layers
        run = sample.compile(with_switches(sample.graph, selection, self._statistics))

        def measure(rows: Sequence[_Row], int8: Container[str]) -> float:
            return sample.error(run(rows, np.array([x in int8 for x in layers], np.float32)), rows)

        costs = np.array([_work_and_weights(sample.graph, name) for name in layers])
        work, _ = totals = costs.sum(axis=0).clip(min=1)
        savings = dict(zip(layers, (costs / totals).sum(axis=1), strict=True))  # in time and size
        count = np.clip(_PROBING_WORK // (len(layers) * work), 1, _PROBED_INPUTS)
        few = sample.rows[:: math.ceil(len(sample.rows) / count)]
        effects = {}
        for name in layers:
            effects[name] = measure(few, {name})
            if show:
                show(len(effects), len(layers))
        # Independent errors add as squares. `left[n]` is what the first n layers leave.
        ranked = sorted(layers, key=lambda name: effects[name] ** 2 / savings[name], reverse=True)
        left = np.sqrt(np.cumsum([effects[name] ** 2 for name in reversed(ranked)]))[::-1]
        floats = 0
        while floats < len(ranked) and not error <= sample.max_error:
            # That estimate is rough, so a round at most halves it, and is measured on all rows.
            wanted = left[floats] * max(0.5, sample.max_error / error)
            floats = max(int((left > wanted).sum()), floats + 1 + floats // 8)
            error = measure(sample.rows, set(ranked[floats:]))
        return {
            name: f"as int8, it alone would move the outputs by {effects[name]:.1%} of their spread"
            for name in ranked[:floats]
        }


@dataclass(frozen=True)
class _Sample:
    """Evenly spaced calibration inputs, with the float model's results for them."""

    graph: Graph  # whose outputs are what is compared: the last layers, and any class scores
    last_layers: Sequence[str]
    scores: str | None
    device: str
    threads: int | None
    rows: tuple[_Row, ...] = ()
    seen: int = 0
    stride: int = 1

    @classmethod
    def empty(cls, graph: Graph, device: str, threads: int | None) -> _Sample:
        """Errors are measured before a softmax, a sigmoid or a box's decoding can hide them."""
        ends = (ops.Conv, ops.MeanPool)
        after = {x.name: x for x in graph.nodes if not isinstance(x.operation, ends)}
        reached = ancestors(after, graph.outputs)
        last = [x.name for x in graph.nodes if x.name in reached and x.name not in after]
        last, first = last or list(graph.outputs), graph.types[graph.outputs[0]]
        scores = graph.outputs[0] if first.size == first.channels > 1 else None
        outputs = tuple(dict.fromkeys([*last, scores] if scores else last))
        return cls(replace(graph, outputs=outputs), last, scores, device, threads)

    @property
    def names(self) -> list[str]:
        return [*self.graph.inputs, *self.graph.outputs]

    @property
    def max_error(self) -> float:
        return MAX_CLASSIFIER_ERROR if self.scores else MAX_ERROR

    def including(self, batches: Mapping[str, Array]) -> _Sample:
        values = sum(self.graph.types[name].size for name in self.names)
        most = max(min(_KEPT_INPUTS, _KEPT_VALUES // values), 1)
        rows, stride, count = self.rows, self.stride, len(batches[self.names[0]])
        for number in range(count):
            if (self.seen + number) % stride == 0:
                rows += ({name: batches[name][number].copy() for name in self.names},)
            if len(rows) > most:
                rows, stride = rows[::2], 2 * stride
        return replace(self, rows=rows, seen=self.seen + count, stride=stride)

    def compile(self, graph: Graph) -> Callable[..., list[_Row]]:
        """Gives a function from rows, and any further inputs, to that graph's results."""
        engine = Model(Network(graph)).compile(self.device, self.threads)

        def run(row: _Row, *more: Array) -> _Row:
            results = engine(
                *(x[None] for x in [row[name] for name in self.graph.inputs] + [*more])
            )
            return {
                name: y[0] for name, y in zip(self.graph.outputs, as_tuple(results), strict=True)
            }

        return lambda rows, *more: [run(row, *more) for row in rows]

    @cached_property
    def variances(self) -> dict[str, float]:
        """A map's is about each channel's own mean. Where values are constant, their size does."""

        def variance(name: str) -> float:
            x = np.stack([row[name].reshape(len(row[name]), -1) for row in self.rows])
            return float(x.var((0, 2) if x.shape[2] > 1 else None).mean() or (x**2).mean() or 1)

        return {name: variance(name) for name in self.last_layers}

    def error(self, results: Sequence[_Row], rows: Sequence[_Row]) -> float:
        """The root mean square over rows and last layers."""
        squares = [
            np.square(result[name] - row[name], dtype=np.float32).mean() / variance
            for result, row in zip(results, rows, strict=True)
            for name, variance in self.variances.items()
        ]
        return math.sqrt(np.mean(squares))

    def agreement(self, results: Sequence[_Row]) -> float | None:
        if not (name := self.scores):
            return None
        pairs = zip(results, self.rows, strict=True)
        return float(np.mean([a[name].argmax() == b[name].argmax() for a, b in pairs]))


def _work_and_weights(graph: Graph, name: str) -> tuple[int, int]:
    """Its work is in MACs, with an allowance for reading its input."""
    node = graph.producers[name]
    reading = _MACS_FOR_A_VALUE * graph.types[node.operands[0]].size
    if not isinstance(conv := node.operation, ops.Conv):
        return reading, 0
    return reading + graph.types[name].size * conv.weights.fan_in, conv.weights.size


def quantize(
    model: Model, inputs: Any, *, device: str = "auto", max_noise: float | None = None
) -> Quantized:
    """Turns float layers and shortcuts into int8, for the ranges that they have on `inputs`.

    `inputs` is an image, a folder of images, a batch as an engine takes it, or an iterable of
    those. For a model with several inputs, it is an iterable of tuples of batches.

    Layers stay float32 as far as is needed to keep the model's outputs, which are measured. With
    `max_noise`, those stay whose own results rounding would disturb by more than that share of
    their spread.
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
        rewriter.add(f"{name}.copy", ops.AsFloat(), name) if name in graph.inputs else name
        for name in names
    ]
    return rewriter.finish()
