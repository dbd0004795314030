"""Post-training quantisation: turns float layers into int8. It changes the answers slightly.

`popcnn.quantization` runs the float model and gathers `Statistics` of the `watched_tensors`. From
those, `select` chooses the layers and a `Grid` for each tensor, and `rewrite` writes the graph.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.rewriter import Rewriter, ancestors
from popcnn.graph.tensor import FLOAT32, INT8, UINT8, Array
from popcnn.graph.weights import Weights
from popcnn.plan.fusion import make_plan
from popcnn.transforms.ranges import int8_sums_fit
from popcnn.transforms.tables import along_inputs, per_channel, sums_of_constant

# These only move or pick values, so quantising before one gives the same as quantising after it.
_DATA_MOVEMENT = (ops.MaxPool, ops.Concatenate, ops.Slice, ops.Upsample, ops.Rearrange)
# Nothing can follow these in their stage.
_STAGE_ENDS = (ops.MeanPool, ops.Softmax, ops.DecodeBoxes)
_GATE_LAYERS = (ops.Conv, ops.Elementwise, ops.Rearrange)
# A stage that only quantises a layer's input is repaid by this many MACs for each input value. A
# layer with this share of the float work is not small, and becomes int8 regardless.
_MACS_TO_REPAY_A_STAGE = 256
_SMALL_SHARE = 0.05
_LEAST_RANGE = 1e-18  # so that a product of two steps stays a float32
_QUIET_CHANNEL = 1e-3  # of a layer's mean variance: a channel that varies less hardly counts
# Few images show less of one channel's range than of a whole tensor's. So a channel with a step of
# its own gets this many times the range that it showed, and at least this share of the tensor's.
_CHANNEL_HEADROOM = 4
_LEAST_CHANNEL_SHARE = 1 / 16


@dataclass(frozen=True)
class Selection:
    convolutions: Mapping[str, RoundedFilters]  # those that become int8
    reasons: Mapping[str, str]  # for those that stay float
    widened: Mapping[str, str]  # for an addition, a gate or a mean: the operand that waits as uint8
    grids: Mapping[str, Grid]  # for each tensor that is needed as uint8


def watched_tensors(graph: Graph) -> list[str]:
    """Those whose statistics `select` needs."""
    around = (name for node, _ in _float_convs(graph) for name in (node.operands[0], node.name))
    gated = (node.operands[0] for node in _gates(graph))
    return list(dict.fromkeys([*around, *_shortcuts(graph).values(), *gated]))


def select(graph: Graph, statistics: Mapping[str, Statistics], max_noise: float) -> Selection:
    """Which layers become int8, and which tensors share a grid."""
    filters = {node.name: RoundedFilters(conv) for node, conv in _float_convs(graph)}
    macs = {name: graph.types[name].size * filters[name].weights[0].size for name in filters}
    sources = {name: graph.producers[name].operands[0] for name in filters}
    all_macs, all_shortcuts = sum(macs.values()), _shortcuts(graph)
    gates, reasons = _gates(graph), {}
    in_gates = ancestors(graph.producers, [gate.operands[1] for gate in gates], _GATE_LAYERS)
    for name, source in sources.items():
        share, each = macs[name] / all_macs, macs[name] / graph.types[source].size
        if share < _SMALL_SHARE and each < _MACS_TO_REPAY_A_STAGE and _costs_a_stage(graph, source):
            reasons[name] = (
                f"its input would need a stage of its own to become bytes, for {each:.3g} MACs "
                f"a value"
            )
        elif share < _SMALL_SHARE and name in in_gates and graph.types[name].extent == (1, 1):
            reasons[name] = "it computes a gate, whose error would reach every pixel of a channel"
        elif not int8_sums_fit(filters[name].weights):
            reasons[name] = "its integer sums could overflow"
    gates = [gate for gate in gates if _own_noise(statistics[gate.operands[0]]) <= max_noise]

    def selection() -> Selection:
        chosen = {name: filters[name] for name in filters if name not in reasons}
        # A shortcut that a float layer reads is in memory as floats already.
        floats = {sources[name] for name in reasons}
        shortcuts = {add: x for add, x in all_shortcuts.items() if x not in floats}
        inputs = {sources[name] for name in chosen}
        gated = [gate.operands[0] for gate in gates if gate.name in inputs]
        widened = shortcuts | {node.name: x for x in gated for node in graph.readers[x]}
        mixed = {sources[name] for name in chosen if not chosen[name].is_depthwise}
        apart = inputs.union(gated) - mixed
        grids = _grids(graph, [*inputs, *widened.values()], apart, statistics)
        in_order = {name: reasons[name] for name in filters if name in reasons}
        return Selection(chosen, in_order, widened, grids)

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
        name: _add_levels(rewriter, name, grids[name], name)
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
        elif waiting := selection.widened.get(name):
            dequantizer = grids[waiting].dequantizer(graph.types[waiting].channels)
            role = "shortcut" if isinstance(node.operation, ops.Add) else "input"
            widened = rewriter.add(f"{name}.{role}", dequantizer, as_uint8[waiting])
            operands = list(node.operands)
            operands[sources.index(waiting)] = widened
            rewriter.define(name, node.operation, *operands)
        if name in grids and isinstance(node.operation, _DATA_MOVEMENT):
            moved = (as_uint8[x] for x in sources)
            as_uint8[name] = rewriter.add(f"{name}.bytes", node.operation, *moved)
        elif name in grids:
            as_uint8[name] = _add_levels(rewriter, name, grids[name], floats)
    return rewriter.finish()


def _add_levels(rewriter: Rewriter, name: str, grid: Grid, floats: str) -> str:
    if isinstance(grid.step, float):
        return rewriter.add(f"{name}.bytes", ops.Quantize(1 / grid.step, grid.zero), floats)
    factors = (1 / grid.step).astype(np.float32)
    steps = rewriter.add(f"{name}.steps", ops.WithConstant("multiply", factors), floats)
    return rewriter.add(f"{name}.bytes", ops.Quantize(1.0, grid.zero), steps)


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


def _gates(graph: Graph) -> list[Node]:
    """The products of squeeze-and-excite: of a map that only they and its mean read, and a gate."""

    def is_gate(node: Node, x: str) -> bool:
        is_product = (
            isinstance(node.operation, ops.Combine) and node.operation.function == "multiply"
        )
        return is_product and graph.types[node.operands[1]].size < graph.types[x].size

    def is_mean(node: Node) -> bool:
        return isinstance(node.operation, ops.MeanPool) and graph.types[node.name].extent == (1, 1)

    return [
        node
        for node in graph.nodes
        if is_gate(node, x := node.operands[0])
        and all(is_gate(reader, x) or is_mean(reader) for reader in graph.readers[x])
        and x not in graph.outputs
        and not _costs_a_stage(graph, x)
    ]


def _own_noise(tensor: Statistics) -> float:
    return tensor.share_of_spread(np.square(Grid.by_channel(tensor).step) / 12)


def _costs_a_stage(graph: Graph, name: str) -> bool:
    """Whether some of its values come from where no stage could quantise them."""
    moved = ancestors(graph.producers, [name], through=_DATA_MOVEMENT)
    nodes = map(graph.producers.get, moved)
    return any(node is None or isinstance(node.operation, _STAGE_ENDS) for node in nodes)


def _grids(
    graph: Graph, read: Iterable[str], apart: Container[str], statistics: Mapping[str, Statistics]
) -> dict[str, Grid]:
    """Tensors that are moved into one another share a grid.

    It covers the values that are read, and not those that a pool drops before. A tensor that
    shares none, and whose readers keep its channels `apart`, gets a step for each channel.
    """
    wanted = set(read)
    groups: dict[str, frozenset[str]] = {}
    for name in wanted:
        moved = ancestors(graph.producers, [name], through=_DATA_MOVEMENT)
        group = frozenset(moved).union(*{groups[x] for x in moved if x in groups})
        groups |= dict.fromkeys(group, group)

    def grid_of(group: frozenset[str]) -> Grid:
        first, *others = group
        if first in apart and not others:
            return Grid.by_channel(statistics[first])
        return Grid.covering([statistics[name] for name in group & wanted])

    grids = {group: grid_of(group) for group in set(groups.values())}
    return {name: grids[group] for name, group in groups.items()}


@dataclass(frozen=True, eq=False)
class Statistics:
    """A running account of a tensor's values, whose size does not grow with their number.

    Ranges, means and variances are each channel's. A range includes 0.
    """

    low: Array = field(default_factory=lambda: np.zeros(1))
    high: Array = field(default_factory=lambda: np.zeros(1))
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
                np.minimum(self.low, values.min((0, 2))),
                np.maximum(self.high, values.max((0, 2))),
                count,
                self.mean + new * shift,
                variance + old * new * shift**2,
            )

    def share_of_spread(self, noise: Array) -> float:
        """Of noise with these variances, in the standard deviation: channels' root mean square."""
        total = noise + self.variance + _QUIET_CHANNEL * self.variance.mean()
        return float(np.sqrt(np.mean(noise / np.where(total > 0, total, 1))))


@dataclass(frozen=True, eq=False)
class Grid:
    """The uint8 level `q` stands for `(q - zero) * step`."""

    step: float | Array  # one, or one a channel
    zero: int

    @classmethod
    def covering(cls, tensors: Sequence[Statistics]) -> Grid:
        low, high = min(x.low.min() for x in tensors), max(x.high.max() for x in tensors)
        step = float(max(high - low, _LEAST_RANGE) / UINT8.high)
        return cls(step, round(-low / step))

    @classmethod
    def by_channel(cls, tensor: Statistics) -> Grid:
        """Channels share the zero point, since it pads the map: the one with the finest steps."""
        whole = cls.covering([tensor])
        low = np.maximum(tensor.low * _CHANNEL_HEADROOM, tensor.low.min())
        high = np.minimum(tensor.high * _CHANNEL_HEADROOM, tensor.high.max())
        zeros = np.arange(UINT8.high + 1)[:, None]
        # Half a step past the last level still rounds to it.
        steps = np.maximum(-low / (zeros + 0.5), high / (UINT8.high + 0.5 - zeros))
        steps = np.maximum(steps, whole.step * _LEAST_CHANNEL_SHARE)
        zero = int(np.log(steps).sum(axis=1).argmin())
        return cls(steps[zero], zero)

    def dequantizer(self, channels: int) -> ops.Normalize:
        return ops.Normalize(*(per_channel(x, channels) for x in (self.zero, self.step)))


class RoundedFilters:
    """A float convolution's filters as int8, with a step for each filter."""

    def __init__(self, conv: ops.Conv) -> None:
        self._conv, self._floats = conv, conv.weights.values()
        largest = np.abs(self._floats).max((1, 2, 3), keepdims=True)
        self._steps = np.maximum(largest, _LEAST_RANGE) / INT8.high
        self.weights = np.rint(self._floats / self._steps).astype(np.int8)

    @property
    def is_depthwise(self) -> bool:
        """Whether each filter reads one channel, whose step its own can then take in."""
        return self._conv.groups > 1 and self.weights.shape[-1] == 1

    def operations(self, grid: Grid, source: Statistics) -> tuple[ops.Conv, ops.Affine]:
        """The convolution of an input on `grid`, and the scaling of its sums back to floats."""
        conv = self._conv
        # Rounded weights shift a result's mean, which the bias takes back.
        bias = conv.bias + sums_of_constant(self._errors(), source.mean, conv.groups)
        scale = self._steps.reshape(-1).astype(np.float64) * self._input_steps(grid)
        return (
            ops.Conv(Weights.of(self.weights), conv.window, conv.groups, zero=grid.zero),
            ops.Affine(scale.astype(np.float32), bias.astype(np.float32)),
        )

    def noise(self, grid: Grid, source: Statistics, result: Statistics) -> float:
        """Rounding's share of a result's spread.

        Errors count as independent, and a value's as uniform over one step.
        """
        squares, errors = (np.square(x, dtype=np.float64) for x in (self._floats, self._errors()))
        noise = squares.sum((1, 2, 3)) * self._input_steps(grid) ** 2 / 12
        noise += sums_of_constant(errors, source.variance, self._conv.groups)
        return result.share_of_spread(noise)

    def _input_steps(self, grid: Grid) -> Array:
        """For each filter."""
        return along_inputs(self.weights, np.asarray(grid.step), self._conv.groups)[:, 0, 0, 0]

    def _errors(self) -> Array:
        return np.asarray(self._floats - self.weights * self._steps)
