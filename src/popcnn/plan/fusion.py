"""Groups a graph's nodes into stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from popcnn import limits
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.window import MAX_FUSED_TAPS
from popcnn.plan.convolutions import (
    PLAIN_KERNELS,
    Convolution,
    Kernel,
    convolutions_in,
    widen_inputs,
)
from popcnn.plan.parts import Part, copy_inputs_into_parts, parts_of, without_last_reshapes
from popcnn.plan.stage import Plan, Stage, Store

_STANDALONE = (
    *(ops.Rearrange, ops.Resample, ops.TopK, ops.Softmax, ops.DecodeBoxes),
    *(ops.Gather, ops.Scatter, ops.Suppress),
)
_READS_ITS_RESULT = (ops.Scatter, ops.Suppress)
_MAX_RECOMPUTING = 2.25  # as for a 3x3 pool of stride 2
_LONGEST_EPILOGUE = 64  # a compiler's time grows faster than a kernel's length


def make_plan(
    graph: Graph, kernels: Sequence[Kernel] = PLAIN_KERNELS, after_pools: bool = False
) -> Plan:
    """`after_pools` is whether element-wise nodes after a pool may join its stage."""
    graph = copy_inputs_into_parts(without_last_reshapes(widen_inputs(graph, kernels)))
    convs = convolutions_in(graph, kernels)
    # A normalisation or a pool that every reader has taken into its convolution needs no stage.
    needed = {
        *graph.outputs,
        *(conv.source for conv in convs.values()),
        *(name for node in graph.nodes if node.name not in convs for name in node.operands),
    }
    fuser = _Fuser(graph, convs, after_pools)
    for node in graph.nodes:
        if node.name in needed:
            fuser.add(node)
    stages = _with_stores(graph, fuser.stages, fuser.parts)
    return Plan(tuple(graph.inputs), stages, graph.outputs, graph.types)


class _Fuser:
    """Puts each node into the stage that gives its last operand, or else into a new one."""

    def __init__(self, graph: Graph, convs: dict[str, Convolution], after_pools: bool) -> None:
        self._graph, self._convs, self._after_pools = graph, convs, after_pools
        self.stages: list[Stage] = []  # without their stores
        self.parts: dict[str, list[Part]] = {}
        self._ready_at: dict[str, int] = {}  # for each tensor, the stage that completes it
        self._deferred: dict[str, Node] = {}

    def add(self, node: Node) -> None:
        name, types = node.name, self._graph.types
        if name in self._convs:
            self._ready_at[name] = self._start(Stage(types[name], self._convs[name]))
        elif parts := parts_of(node, types, self.parts):
            self.parts[name] = parts
            self._ready_at[name] = max(self._ready_at[part.value] for part in parts)
        elif isinstance(node.operation, _STANDALONE):
            self._ready_at[name] = self._start(Stage(types[name], standalone=node))
        elif self._widens(node) and _readers_take_it_in(self._graph, node):
            self._deferred[name] = node
        elif self._after_pools and (number := self._pooling_stage(node)) is not None:
            stage, self._ready_at[name] = self.stages[number], number
            self.stages[number] = replace(stage, after_pools=(*stage.after_pools, node))
        else:
            self._ready_at[name] = self._fuse(node)

    def _start(self, stage: Stage) -> int:
        self.stages.append(stage)
        return len(self.stages) - 1

    def _widens(self, node: Node) -> bool:
        """Whether its operand takes less memory than its result."""
        graph, name = self._graph, node.operands[0]
        if isinstance(node.operation, ops.Affine) and (conv := self._convs.get(name)):
            return conv.kernel.narrows_sums and graph.types[name].narrowest_dtype.itemsize < 4
        return (
            isinstance(node.operation, ops.Normalize | ops.Rescale)
            and graph.types[name].format.is_unsigned
            and not graph.is_pixels(name)
        )

    def _pooling_stage(self, node: Node) -> int | None:
        """The stage whose pooled values are all that an element-wise node reads."""
        number = self._ready_at.get(node.operands[0])
        if number is None or isinstance(node.operation, ops.Pool):
            return None
        return number if self.stages[number].pooled_values >= set(node.operands) else None

    def _fuse(self, node: Node) -> int:
        """Adds an element-wise node or a pool. Its earlier operands are in memory by then."""
        deferred = self._deferred
        reads = tuple(deferred[x].operands[0] if x in deferred else x for x in node.operands)
        number = max(self._ready_at.get(name, -1) for name in reads)
        unfinished = any(x in self.parts and self._ready_at[x] == number for x in reads)
        reader = replace(node, operands=reads)
        if number < 0 or unfinished or not _can_join(self._graph, self.stages[number], reader):
            number = self._start(Stage(self._graph.types[node.operands[0]]))
        stage = self.stages[number]
        missing = [
            x for x in dict.fromkeys(node.operands) if x in deferred and x not in stage.values
        ]
        epilogue = (*stage.epilogue, *(deferred[x] for x in missing))
        if isinstance(node.operation, ops.Pool):
            self.stages[number] = replace(stage, epilogue=epilogue, pools=(*stage.pools, node))
        else:
            self.stages[number] = replace(stage, epilogue=(*epilogue, node))
        return number


def _readers_take_it_in(graph: Graph, node: Node) -> bool:
    """It can then run in each reader's stage, so that a shortcut or a gated map waits narrow."""

    def takes_it_in(reader: Node) -> bool:
        combines = isinstance(reader.operation, ops.Add | ops.Combine)
        keeps_shape = graph.types[reader.name].shape == graph.types[node.name].shape
        averages = isinstance(reader.operation, ops.MeanPool | ops.IntegerMean)
        return (combines and keeps_shape) or averages

    return node.name not in graph.outputs and all(map(takes_it_in, graph.readers[node.name]))


def _can_join(graph: Graph, stage: Stage, node: Node) -> bool:
    if stage.standalone or stage.pooled_values.intersection(node.operands):
        return False
    if len(stage.epilogue) + len(stage.pools) >= _LONGEST_EPILOGUE:
        return False
    if not isinstance(node.operation, ops.Pool):
        return graph.types[node.name].shape == stage.domain.shape
    window, conv = node.operation.window, stage.conv
    if stage.pool not in (None, window):
        return False
    if not window.is_tiling:
        overlap = window.taps / (window.stride[0] * window.stride[1])
        is_small = window.taps <= MAX_FUSED_TAPS and overlap <= _MAX_RECOMPUTING
        pays = is_small and conv is not None and conv.kernel.recomputes(conv)
        return pays and _is_only_use(graph, stage, node)
    holds_sums = not conv or (conv.kernel.sums_once and not conv.kernel.leaves_large_pools)
    takes_any_size = isinstance(node.operation, ops.MaxPool) and holds_sums
    if window.taps > MAX_FUSED_TAPS and not takes_any_size:
        return False
    return window.covers(stage.domain.extent) or _is_only_use(graph, stage, node)


def _is_only_use(graph: Graph, stage: Stage, node: Node) -> bool:
    """Whether nothing but this pool wants any of the stage's values."""
    chain = [*([stage.conv.name] if stage.conv else []), *(n.name for n in stage.epilogue)]
    return chain[-1:] == [node.operands[0]] and all(
        (reader := graph.only_reader(name)) is not None and reader.name == following
        for name, following in zip(chain, [*chain[1:], node.name], strict=True)
    )


def _with_stores(
    graph: Graph, bare: list[Stage], parts: dict[str, list[Part]]
) -> tuple[Stage, ...]:
    """Each value is stored if a later stage or the caller reads it."""
    in_memory = {name for stage in bare for name in stage.reads}
    in_memory |= {n.name for n in graph.nodes if isinstance(n.operation, _READS_ITS_RESULT)}
    wanted = [Store(name) for name in graph.producers if name in in_memory]
    wanted += [Store(name, number) for number, name in enumerate(graph.outputs)]
    stores: dict[int, list[Store]] = {number: [] for number in range(len(bare))}
    stage_of = {name: number for number, stage in enumerate(bare) for name in stage.values}
    total = limits.Tally(limits.PLAN_STORES)
    for whole in wanted:
        for store in [replace(whole, part=part) for part in parts.get(whole.name, [])] or [whole]:
            (own := stores[stage_of[store.value]]).append(store)
            limits.STAGE_STORES.require(len(own), f"layer {store.value!r}")
            total.add(1, f"at layer {whole.name!r}, the model")
    return tuple(replace(stage, stores=tuple(stores[number])) for number, stage in enumerate(bare))
