"""Which layers become int8, and which tensors share a grid of bytes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.tensor import FLOAT32
from popcnn.plan.fusion import make_plan
from popcnn.transforms.optimize.magnitudes import byte_sums_fit
from popcnn.transforms.quantize.rounding import Grid, RoundedFilters
from popcnn.transforms.quantize.statistics import Statistics

# Rounding before one of these gives the same bytes as rounding after it.
MOVERS = (ops.MaxPool, ops.Concatenate, ops.Slice, ops.Upsample, ops.Rearrange)
# Nothing can follow these in their stage.
_STAGE_ENDS = (ops.MeanPool, ops.Softmax, ops.DecodeBoxes)
# A layer with less of the float work than this does not repay a stage that only makes its bytes.
_SMALL_SHARE = 0.05


@dataclass(frozen=True)
class Selection:
    products: Mapping[str, RoundedFilters]
    reasons: Mapping[str, str]  # for the products that stay float
    shortcuts: Mapping[str, str]  # for an addition, the operand that it reads as bytes
    grids: Mapping[str, Grid]  # for each tensor that is needed as bytes


def watched_tensors(graph: Graph) -> list[str]:
    """Those whose statistics `select` needs."""
    around = (name for node, _ in _products(graph) for name in (node.operands[0], node.name))
    return list(dict.fromkeys([*around, *_shortcuts(graph).values()]))


def select(graph: Graph, statistics: Mapping[str, Statistics], max_noise: float) -> Selection:
    filters = {node.name: RoundedFilters(product) for node, product in _products(graph)}
    macs = {name: graph.types[name].size * filters[name].weights[0].size for name in filters}
    sources = {name: graph.producers[name].operands[0] for name in filters}
    reasons: dict[str, str] = {}
    for name, source in sources.items():
        share = macs[name] / sum(macs.values())
        if share < _SMALL_SHARE and _costs_a_stage(graph, source):
            reasons[name] = (
                f"its input would need a stage of its own to become bytes, for {share:.1%} "
                f"of the float work"
            )
        elif not byte_sums_fit(filters[name].weights):
            reasons[name] = "its integer sums could overflow"

    def selection() -> Selection:
        products = {name: filters[name] for name in filters if name not in reasons}
        # A shortcut that a float layer reads is in memory as floats already.
        floats = {sources[name] for name in reasons}
        shortcuts = {add: x for add, x in _shortcuts(graph).items() if x not in floats}
        read = [*(sources[name] for name in products), *shortcuts.values()]
        in_order = {name: reasons[name] for name in filters if name in reasons}
        return Selection(products, in_order, shortcuts, _grids(graph, read, statistics))

    # Leaving a layer out can only make the others' grids finer, so one round is enough.
    draft = selection()
    for name, rounded in draft.products.items():
        source = sources[name]
        noise = rounded.noise(draft.grids[source], statistics[source], statistics[name])
        if noise > max_noise:
            reasons[name] = f"rounding would disturb its results by {noise:.1%} of their spread"
    return selection()


def _products(graph: Graph) -> list[tuple[Node, ops.Conv]]:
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


def _moved_into(graph: Graph, name: str) -> set[str]:
    """A tensor, and all whose values reach it by being moved alone."""
    found, waiting = {name}, [name]
    while waiting:
        node = graph.producers.get(waiting.pop())
        if node and isinstance(node.operation, MOVERS):
            waiting += set(node.operands) - found
            found.update(node.operands)
    return found


def _costs_a_stage(graph: Graph, name: str) -> bool:
    nodes = map(graph.producers.get, _moved_into(graph, name))
    return any(node is None or isinstance(node.operation, _STAGE_ENDS) for node in nodes)


def _grids(
    graph: Graph, read: Iterable[str], statistics: Mapping[str, Statistics]
) -> dict[str, Grid]:
    """A grid covers the values that are read, and not those that a pool drops before."""
    wanted = set(read)
    groups: dict[str, frozenset[str]] = {}
    for name in wanted:
        moved = _moved_into(graph, name)
        group = frozenset(moved).union(*{groups[x] for x in moved if x in groups})
        groups |= dict.fromkeys(group, group)
    grids = {
        group: Grid.covering([statistics[name] for name in group & wanted])
        for group in set(groups.values())
    }
    return {name: grids[group] for name, group in groups.items()}
