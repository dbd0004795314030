"""Post-training quantisation: turns float layers into int8. It changes the answers slightly.

`popcnn.quantization` runs the float model and gathers `Statistics`. From those, `select` chooses a
`ByteGrid` for each tensor and rounds the filters, and `rewrite` writes the graph.
`with_switches` writes the graph on which each layer's effect is measured.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node, unused_name
from popcnn.graph.rewriter import Rewriter, ancestors
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import MAX_FUSED_TAPS
from popcnn.plan.fusion import make_plan
from popcnn.transforms.ranges import int8_sums_fit
from popcnn.transforms.rounding import (
    ByteGrid,
    Moments,
    Ranges,
    RoundedFilters,
    clipped_range,
    with_headroom,
)

# Nothing can follow these in their stage.
_STAGE_ENDS = (ops.MeanPool, ops.Softmax, ops.DecodeBoxes)
_GATE_LAYERS = (ops.Conv, ops.Elementwise, ops.Rearrange)
# A stage that only quantises a layer's input is repaid by this many MACs for each input value. A
# layer with this share of the float work is not small, and becomes int8 regardless.
_MACS_TO_REPAY_A_STAGE = 256
_SMALL_SHARE = 0.05
# A step for each channel costs other runtimes time, so it must remove this much of the noise.
_LEAST_GAIN = 0.2


@dataclass(frozen=True)
class Selection:
    convolutions: Mapping[str, RoundedFilters]  # those that become int8
    reasons: Mapping[str, str]  # for those that stay float
    widened: Mapping[str, str]  # for an addition, a gate or a mean: the operand that waits as uint8
    grids: Mapping[str, ByteGrid]  # for each tensor that is needed as uint8

    @property
    def layers(self) -> list[str]:
        """Those that read uint8."""
        return [*self.convolutions, *self.widened]


@dataclass(frozen=True)
class Statistics:
    """What `select` needs to know of a graph's values. Its size does not grow with their number."""

    ranges: Mapping[str, Ranges]  # of the tensors that might become uint8
    moments: Mapping[str, Moments]  # of those, and of the float layers' results

    @classmethod
    def empty(cls, graph: Graph) -> Statistics:
        convs = [node for node, _ in _float_convs(graph)]
        readers = (*convs, *_gates(graph), *_last_means(graph))
        read = [*(node.operands[0] for node in readers), *_shortcuts(graph).values()]
        results = (node.name for node in convs)
        return cls(dict.fromkeys(read, Ranges()), dict.fromkeys([*read, *results], Moments()))

    def including(self, batches: Mapping[str, Array]) -> Statistics:
        return Statistics(
            {name: x.including(batches[name]) for name, x in self.ranges.items()},
            {name: x.including(batches[name]) for name, x in self.moments.items()},
        )


def select(graph: Graph, statistics: Statistics, excluded: Mapping[str, str]) -> Selection:
    """Which layers read uint8, and on which grids. The `excluded` do not, for the reasons given."""
    convs = {node.name: conv for node, conv in _float_convs(graph)}
    sources = {name: graph.producers[name].operands[0] for name in convs}
    reasons = {**excluded, **_not_worth_it(graph)}
    readers: dict[str, list[str]] = defaultdict(list)
    for name in convs:
        if name not in reasons:
            readers[sources[name]].append(name)

    feeding = ancestors(graph.producers, list(readers), through=ops.DATA_MOVEMENT)
    gated = [gate.operands[0] for gate in _gates(graph) if gate.name in readers]
    widened = _shortcuts(graph) | {node.name: x for x in gated for node in graph.readers[x]}
    widened |= {x.name: x.operands[0] for x in _last_means(graph) if x.name in feeding}
    # What one layer reads as floats is in memory as floats for all.
    floats = {x for name, x in (sources | widened).items() if name in reasons}
    widened = {name: x for name, x in widened.items() if x not in floats}

    grids: dict[str, ByteGrid] = {}
    filters: dict[str, RoundedFilters] = {}
    read, moments = {*readers, *widened.values()}, statistics.moments
    for group in _groups(graph, read):
        layers = [name for x in group for name in readers.get(x, [])]
        waiting = [x for x in group if x in read and x not in readers]
        least = math.inf
        for option in _grid_options(graph, group, read, statistics):
            rounded = {name: RoundedFilters(convs[name], option[sources[name]]) for name in layers}
            noise = math.hypot(
                *(rounded[x].noise(moments[sources[x]], moments[x]) for x in layers),
                *(option[x].noise(moments[x]) for x in waiting),
            )
            if not noise >= (1 - _LEAST_GAIN) * least:
                least = noise
                grids |= option
                filters |= rounded
    if too_wide := [name for name, x in filters.items() if not int8_sums_fit(x.weights)]:
        overflows = dict.fromkeys(too_wide, "its integer sums could overflow")
        return select(graph, statistics, {**excluded, **overflows})
    return Selection(
        {name: filters[name] for name in convs if name in filters},
        {name: reasons[name] for name in convs if name in reasons},
        widened,
        grids,
    )


def noisy_layers(
    graph: Graph, selection: Selection, statistics: Statistics, max_noise: float
) -> dict[str, str]:
    """The layers and gates whose estimated noise is too large, each with that as a reason."""
    noises = {
        name: rounded.noise(
            statistics.moments[graph.producers[name].operands[0]], statistics.moments[name]
        )
        for name, rounded in selection.convolutions.items()
    }
    for gate in _gates(graph):
        if x := selection.widened.get(gate.name):
            noises[gate.name] = selection.grids[x].noise(statistics.moments[x])
    return {
        name: f"rounding would disturb its results by {noise:.1%} of their spread"
        for name, noise in noises.items()
        if noise > max_noise
    }


def rewrite(graph: Graph, selection: Selection, statistics: Statistics) -> Graph:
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
        if name in selection.convolutions:
            (source,) = sources
            conv, scaling = _int8_operations(graph, selection, statistics, name)
            floats = _define_int8_layer(rewriter, name, conv, scaling, as_uint8[source])
        elif waiting := selection.widened.get(name):
            dequantizer = grids[waiting].dequantizer(graph.types[waiting].channels)
            role = "shortcut" if isinstance(node.operation, ops.Add) else "input"
            widened = rewriter.add(f"{name}.{role}", dequantizer, as_uint8[waiting])
            operands = list(node.operands)
            operands[sources.index(waiting)] = widened
            rewriter.define(name, node.operation, *operands)
        if name in grids and isinstance(node.operation, ops.DATA_MOVEMENT):
            moved = (as_uint8[x] for x in sources)
            as_uint8[name] = rewriter.add(f"{name}.bytes", node.operation, *moved)
        elif name in grids:
            as_uint8[name] = _add_levels(rewriter, name, grids[name], floats)
    return rewriter.finish()


def with_switches(graph: Graph, selection: Selection, statistics: Statistics) -> Graph:
    """Both forms of each of `selection.layers`, and one more input: 1 for int8, or 0, for each.

    So one compiled program runs any choice of layers.
    """
    layers, switches = selection.layers, unused_name("switches", graph.types)
    inputs = {**graph.inputs, switches: TensorType(FLOAT32, (len(layers),))}
    rewriter, numbers = (
        Rewriter(replace(graph, inputs=inputs)),
        {x: n for n, x in enumerate(layers)},
    )

    def either(layer: str, exact: str, rounded: str) -> tuple[ops.Operation, str, str]:
        channels = rewriter.types[exact].channels
        picks = np.zeros((channels, 1, 1, len(layers)), np.float32)
        picks[..., numbers[layer]] = 1
        picking = ops.Conv(Weights.of(picks), None, bias=np.zeros(channels, np.float32))
        switch = rewriter.add(f"{layer}.switch", picking, switches)
        error = rewriter.add(f"{layer}.error", ops.Combine("subtract"), rounded, exact)
        switched = rewriter.add(f"{layer}.switched", ops.Combine("multiply"), error, switch)
        return ops.Combine("add"), switched, exact

    for node in rewriter.visit():
        name, operands = node.name, list(node.operands)
        if name in numbers:
            source = selection.widened.get(name, operands[0])
            grid = selection.grids[source]
            levels = _add_levels(rewriter, name, grid, source)
        if name in selection.convolutions:
            conv, scaling = _int8_operations(graph, selection, statistics, name)
            exact = rewriter.add(f"{name}.exact", node.operation, source)
            sums = rewriter.add(f"{name}.sums", conv, levels)
            rewriter.define(name, *either(name, exact, rewriter.add(f"{name}.int8", scaling, sums)))
        elif name in numbers:
            dequantizer = grid.dequantizer(graph.types[source].channels)
            rounded = rewriter.add(f"{name}.int8", dequantizer, levels)
            chosen = rewriter.add(f"{name}.input", *either(name, source, rounded))
            operands[operands.index(source)] = chosen
            rewriter.define(name, node.operation, *operands)
    return rewriter.finish()


def _int8_operations(
    graph: Graph, selection: Selection, statistics: Statistics, name: str
) -> tuple[ops.Conv, ops.Affine]:
    (source,) = graph.producers[name].operands
    # The means of sparse maps are often under half a step, and all of those round down.
    is_vector = graph.types[source].size == graph.types[source].channels
    loss = selection.grids[source].mean_loss(statistics.ranges[source]) if is_vector else 0
    return selection.convolutions[name].operations(statistics.moments[source], loss)


def _add_levels(rewriter: Rewriter, name: str, grid: ByteGrid, floats: str) -> str:
    *scalings, rounding = grid.quantizer()
    for scaling in scalings:
        floats = rewriter.add(f"{name}.steps", scaling, floats)
    return rewriter.add(f"{name}.bytes", rounding, floats)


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


# What could read uint8


def _float_convs(graph: Graph) -> list[tuple[Node, ops.Conv]]:
    return [(n, n.operation) for n in graph.nodes if ops.is_conv(n.operation, FLOAT32)]


def _not_worth_it(graph: Graph) -> dict[str, str]:
    """The small layers that int8 would not make faster, each with the reason."""
    macs = {n.name: graph.types[n.name].size * x.weights.fan_in for n, x in _float_convs(graph)}
    in_gates = ancestors(graph.producers, [x.operands[1] for x in _gates(graph)], _GATE_LAYERS)
    small, reasons = _SMALL_SHARE * sum(macs.values()), {}
    for name in (name for name in macs if macs[name] < small):
        (source,) = graph.producers[name].operands
        each = macs[name] / graph.types[source].size
        if name in in_gates and graph.types[name].extent == (1, 1):
            reasons[name] = "it computes a gate, whose error would reach every pixel of a channel"
        elif _is_constant(graph, source):
            reasons[name] = "its input is a constant"
        elif each < _MACS_TO_REPAY_A_STAGE and _costs_a_stage(graph, source):
            reasons[name] = (
                f"its input would need a stage of its own to become bytes, for {each:.3g} MACs "
                f"a value"
            )
    return reasons


def _is_constant(graph: Graph, name: str) -> bool:
    """As is the map of ones from which recognition computes a layer's border."""
    node = graph.producers.get(name)
    if node and isinstance(node.operation, ops.Slice):
        return _is_constant(graph, node.operands[0])
    return bool(node and isinstance(node.operation, ops.Affine) and not node.operation.scale.any())


def _shortcuts(graph: Graph) -> dict[str, str]:
    """Additions, each with a float operand that waits for it in memory.

    Not those among a network's last steps, which add such things as coordinates and indices.
    """
    convs = [node.name for node in graph.nodes if isinstance(node.operation, ops.Conv)]
    before_convs = ancestors(graph.producers, convs)
    return {
        node.name: name
        for stage in make_plan(graph).stages
        for node in stage.epilogue
        if isinstance(node.operation, ops.Add) and (stage.conv or node.name in before_convs)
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


def _last_means(graph: Graph) -> list[Node]:
    """Means that are a stage of their own, and all that reads a map."""
    return [
        node
        for node in graph.nodes
        if isinstance(node.operation, ops.MeanPool)
        and node.operation.window.taps > MAX_FUSED_TAPS
        and graph.only_reader(node.operands[0])
        and not _costs_a_stage(graph, node.operands[0])
    ]


def _costs_a_stage(graph: Graph, name: str) -> bool:
    """Whether some of its values come from where no stage could quantise them."""
    moved = ancestors(graph.producers, [name], through=ops.DATA_MOVEMENT)
    nodes = map(graph.producers.get, moved)
    return any(node is None or isinstance(node.operation, _STAGE_ENDS) for node in nodes)


# Grids


def _groups(graph: Graph, read: Iterable[str]) -> list[list[str]]:
    """The tensors that are moved into one another, and so share a grid, in the graph's order."""
    groups: dict[str, frozenset[str]] = {}
    for name in read:
        moved = ancestors(graph.producers, [name], through=ops.DATA_MOVEMENT)
        group = frozenset(moved).union(*{groups[x] for x in moved if x in groups})
        groups |= dict.fromkeys(group, group)
    in_order = defaultdict(list)
    for name in graph.types:
        if name in groups:
            in_order[groups[name]].append(name)
    return list(in_order.values())


def _grid_options(
    graph: Graph, group: Sequence[str], read: Collection[str], statistics: Statistics
) -> list[dict[str, ByteGrid]]:
    """One step for the whole group; and, if its channels stay apart, a step for each.

    They cover the values that are read, and not those that a pool drops before.
    """
    seen = {name: statistics.ranges[name] for name in group if name in read}
    whole = clipped_range(list(seen.values()))
    options = [dict.fromkeys(group, ByteGrid.covering(*whole))]
    if numbers := _channel_numbers(graph, group):
        channels = Ranges(*np.zeros((3, 1 + max(x.max() for x in numbers.values()))))
        for name, tensor in seen.items():
            np.minimum.at(channels.low, numbers[name], tensor.low)
            np.maximum.at(channels.high, numbers[name], tensor.high)
            np.maximum.at(channels.runner_up, numbers[name], tensor.runner_up)
        grid = ByteGrid.by_channel(*with_headroom(channels, whole))
        options.append({name: grid.of_channels(numbers[name]) for name in group})
    return options


def _channel_numbers(graph: Graph, group: Sequence[str]) -> dict[str, Array] | None:
    """Numbers the channels that are computed, and follows them. None if a move mixes them."""
    numbers: dict[str, Array] = {}
    count = 0
    for name in group:
        node, tensor = graph.producers.get(name), graph.types[name]
        if node is None or not isinstance(node.operation, ops.DATA_MOVEMENT):
            numbers[name], count = count + np.arange(tensor.channels), count + tensor.channels
            continue
        moved = np.concatenate([numbers[x] for x in node.operands])
        if isinstance(node.operation, ops.Slice):
            moved = moved[node.operation.start : node.operation.stop]
        elif isinstance(node.operation, ops.Rearrange):
            pixels = graph.types[node.operands[0]].size // len(moved)
            channels = node.operation.sources().reshape(tensor.channels, -1) // pixels
            if (channels != channels[:, :1]).any():
                return None
            moved = moved[channels[:, 0]]
        numbers[name] = moved
    return numbers
