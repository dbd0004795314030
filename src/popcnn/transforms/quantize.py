"""Post-training quantisation: turns float layers into int8. It changes the answers slightly.

`popcnn.quantization` runs the float model and gathers `Statistics` of the `watched_tensors`. From
those, `select` chooses the layers and a `Grid` for each tensor, and `rewrite` writes the graph.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.rewriter import Rewriter, ancestors
from popcnn.graph.tensor import FLOAT32, INT8, UINT8, Array
from popcnn.graph.weights import Weights
from popcnn.plan.fusion import make_plan
from popcnn.transforms.ranges import int8_sums_fit
from popcnn.transforms.tables import per_channel, sums_of_constant

# These only move or pick values, so quantising before one gives the same as quantising after it.
_DATA_MOVEMENT = (ops.MaxPool, ops.Concatenate, ops.Slice, ops.Upsample, ops.Rearrange)
# Nothing can follow these in their stage.
_STAGE_ENDS = (ops.MeanPool, ops.Softmax, ops.DecodeBoxes)
# A layer with less of the float work than this does not repay a stage that only quantises.
_SMALL_SHARE = 0.05
_LEAST_RANGE = 1e-18  # so that a product of two steps stays a float32
_QUIET_CHANNEL = 1e-3  # of a layer's mean variance: a channel that varies less hardly counts


@dataclass(frozen=True)
class Selection:
    convolutions: Mapping[str, RoundedFilters]  # those that become int8
    reasons: Mapping[str, str]  # for those that stay float
    shortcuts: Mapping[str, str]  # for an addition, the operand that it reads as uint8
    grids: Mapping[str, Grid]  # for each tensor that is needed as uint8


def watched_tensors(graph: Graph) -> list[str]:
    """Those whose statistics `select` needs."""
    around = (name for node, _ in _float_convs(graph) for name in (node.operands[0], node.name))
    return list(dict.fromkeys([*around, *_shortcuts(graph).values()]))


def select(graph: Graph, statistics: Mapping[str, Statistics], max_noise: float) -> Selection:
    """Which layers become int8, and which tensors share a grid."""
    filters = {node.name: RoundedFilters(conv) for node, conv in _float_convs(graph)}
    macs = {name: graph.types[name].size * filters[name].weights[0].size for name in filters}
    sources = {name: graph.producers[name].operands[0] for name in filters}
    all_macs, all_shortcuts = sum(macs.values()), _shortcuts(graph)
    reasons: dict[str, str] = {}
    for name, source in sources.items():
        share = macs[name] / all_macs
        if share < _SMALL_SHARE and _costs_a_stage(graph, source):
            reasons[name] = (
                f"its input would need a stage of its own to become bytes, for {share:.1%} "
                f"of the float work"
            )
        elif not int8_sums_fit(filters[name].weights):
            reasons[name] = "its integer sums could overflow"

    def selection() -> Selection:
        chosen = {name: filters[name] for name in filters if name not in reasons}
        # A shortcut that a float layer reads is in memory as floats already.
        floats = {sources[name] for name in reasons}
        shortcuts = {add: x for add, x in all_shortcuts.items() if x not in floats}
        read = [*(sources[name] for name in chosen), *shortcuts.values()]
        in_order = {name: reasons[name] for name in filters if name in reasons}
        return Selection(chosen, in_order, shortcuts, _grids(graph, read, statistics))

    # Leaving a layer out can only make the others' grids finer, so one round is enough.
    first = selection()
    for name, rounded in first.convolutions.items():
        source = sources[name]
        noise = rounded.noise(first.grids[source], statistics[source], statistics[name])
        if noise > max_noise:
            reasons[name] = f"rounding would disturb its results by {noise:.1%} of their spread"
    return selection()


def rewrite(graph: Graph, selection: Selection, statistics: Mapping[str, Statistics]) -> Graph:
    """The int8 graph. Values become uint8 in the stage that computes them, and move as uint8."""
    rewriter, grids = Rewriter(graph), selection.grids
    as_uint8 = {
        name: rewriter.add(f"{name}.bytes", grids[name].quantizer(), name)
        for name in graph.inputs
        if name in grids
    }
    for node in rewriter.visit():
        name = floats = node.name
        sources = graph.producers[name].operands  # by the names that the selection knows
        if rounded := selection.convolutions.get(name):
            (source,) = sources
            conv, scaling = rounded.operations(grids[source], statistics[source])
            floats = _define_int8_layer(rewriter, name, conv, scaling, as_uint8[source])
        elif shortcut := selection.shortcuts.get(name):
            dequantizer = grids[shortcut].dequantizer(graph.types[shortcut].channels)
            widened = rewriter.add(f"{name}.shortcut", dequantizer, as_uint8[shortcut])
            operands = list(node.operands)
            operands[sources.index(shortcut)] = widened
            rewriter.define(name, node.operation, *operands)
        if name in grids and isinstance(node.operation, _DATA_MOVEMENT):
            moved = (as_uint8[x] for x in sources)
            as_uint8[name] = rewriter.add(f"{name}.bytes", node.operation, *moved)
        elif name in grids:
            as_uint8[name] = rewriter.add(f"{name}.bytes", grids[name].quantizer(), floats)
    return rewriter.finish()


def _define_int8_layer(
    rewriter: Rewriter, name: str, conv: ops.Conv, scaling: ops.Affine, source: str
) -> str:
    """Gives the name of its floats. Summaries expect the sums to be called `layer.sums`."""
    if not name.endswith(".sums"):
        return rewriter.define(name, scaling, rewriter.add(f"{name}.sums", conv, source))
    sums = rewriter.define(name, conv, source)
    floats = rewriter.add(f"{name.removesuffix('.sums')}.scaled", scaling, sums)
    rewriter.redirect(name, floats)
    rewriter.outputs = [floats if output == name else output for output in rewriter.outputs]
    return floats


def _float_convs(graph: Graph) -> list[tuple[Node, ops.Conv]]:
    return [(n, n.operation) for n in graph.nodes if ops.is_conv(n.operation, FLOAT32)]


def _shortcuts(graph: Graph) -> dict[str, str]:
    """Additions, each with a float operand that waits for it in memory."""
    return {
        node.name: name
        for stage in make_plan(graph).stages
        for node in stage.epilogue
        if isinstance(node.operation, ops.Add)
        for name in node.operands
        if name in stage.loads
        and graph.types[name].format == FLOAT32
        and graph.types[name].shape == stage.domain.shape
        and not _costs_a_stage(graph, name)
    }


def _costs_a_stage(graph: Graph, name: str) -> bool:
    """Whether some of its values come from where no stage could quantise them."""
    moved = ancestors(graph.producers, [name], through=_DATA_MOVEMENT)
    nodes = map(graph.producers.get, moved)
    return any(node is None or isinstance(node.operation, _STAGE_ENDS) for node in nodes)


def _grids(
    graph: Graph, read: Iterable[str], statistics: Mapping[str, Statistics]
) -> dict[str, Grid]:
    """Tensors that are moved into one another share a grid.

    It covers the values that are read, and not those that a pool drops before.
    """
    wanted = set(read)
    groups: dict[str, frozenset[str]] = {}
    for name in wanted:
        moved = ancestors(graph.producers, [name], through=_DATA_MOVEMENT)
        group = frozenset(moved).union(*{groups[x] for x in moved if x in groups})
        groups |= dict.fromkeys(group, group)
    grids = {
        group: Grid.covering([statistics[name] for name in group & wanted])
        for group in set(groups.values())
    }
    return {name: grids[group] for name, group in groups.items()}


@dataclass(frozen=True, eq=False)
class Statistics:
    """A running account of a tensor's values, whose size does not grow with their number.

    The range is the whole tensor's, and includes 0. Means and variances are each channel's.
    """

    low: float = 0.0
    high: float = 0.0
    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(1))
    variance: Array = field(default_factory=lambda: np.zeros(1))

    def including(self, batch: Array) -> Statistics:
        values = batch.reshape(*batch.shape[:2], -1)
        count = self.count + values[:, 0].size
        old, new = self.count / count, 1 - self.count / count
        with np.errstate(invalid="ignore"):
            shift = values.mean((0, 2), np.float64) - self.mean
            variance = old * self.variance + new * values.var((0, 2), np.float64)
            return Statistics(
                float(values.min(initial=self.low)),
                float(values.max(initial=self.high)),
                count,
                self.mean + new * shift,
                variance + old * new * shift**2,
            )


@dataclass(frozen=True)
class Grid:
    """The uint8 level `q` stands for `(q - zero) * step`."""

    step: float
    zero: int

    @classmethod
    def covering(cls, tensors: Sequence[Statistics]) -> Grid:
        low, high = min(x.low for x in tensors), max(x.high for x in tensors)
        step = max(high - low, _LEAST_RANGE) / UINT8.high
        return cls(step, round(-low / step))

    def quantizer(self) -> ops.Quantize:
        return ops.Quantize(1 / self.step, self.zero)

    def dequantizer(self, channels: int) -> ops.Normalize:
        return ops.Normalize(*(per_channel(x, channels) for x in (self.zero, self.step)))


class RoundedFilters:
    """A float convolution's filters as int8, with a step for each filter."""

    def __init__(self, conv: ops.Conv) -> None:
        self._conv, self._floats = conv, conv.weights.values()
        largest = np.abs(self._floats).max((1, 2, 3), keepdims=True)
        self._steps = np.maximum(largest, _LEAST_RANGE) / INT8.high
        self.weights = np.rint(self._floats / self._steps).astype(np.int8)

    def operations(self, grid: Grid, source: Statistics) -> tuple[ops.Conv, ops.Affine]:
        """The convolution of an input on `grid`, and the scaling of its sums back to floats."""
        conv = self._conv
        # Rounded weights shift a result's mean, which the bias takes back.
        bias = conv.bias + sums_of_constant(self._errors(), source.mean, conv.groups)
        scale = self._steps.reshape(-1).astype(np.float64) * grid.step
        return (
            ops.Conv(Weights.of(self.weights), conv.window, conv.groups, zero=grid.zero),
            ops.Affine(scale.astype(np.float32), bias.astype(np.float32)),
        )

    def noise(self, grid: Grid, source: Statistics, result: Statistics) -> float:
        """Rounding's share of a result's standard deviation: the root mean square of channels'.

        Errors count as independent, and a value's as uniform over one step.
        """
        squares, errors = (np.square(x, dtype=np.float64) for x in (self._floats, self._errors()))
        noise = squares.sum((1, 2, 3)) * grid.step**2 / 12
        noise += sums_of_constant(errors, source.variance, self._conv.groups)
        total = noise + result.variance + _QUIET_CHANNEL * result.variance.mean()
        return float(np.sqrt(np.mean(noise / np.where(total > 0, total, 1))))

    def _errors(self) -> Array:
        return np.asarray(self._floats - self.weights * self._steps)
