"""Groups a graph's nodes into stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from popcnn import limits
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import (
    Add,
    DecodeBoxes,
    MaxPool,
    Normalize,
    Pool,
    Rearrange,
    Resample,
    Rescale,
    Softmax,
    TopK,
)
from popcnn.graph.tensor import UINT8, TensorType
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

_MAX_RECOMPUTING = 2.25  # as for a 3x3 pool of stride 2
_LONGEST_EPILOGUE = 64  # a compiler's time grows faster than a kernel's length


@dataclass
class _Draft:
    domain: TensorType
    conv: Convolution | None = None
    standalone: Node | None = None
    epilogue: list[Node] = field(default_factory=list)
    pools: list[Node] = field(default_factory=list)
    after_pools: list[Node] = field(default_factory=list)

    def without_stores(self) -> Stage:
        epilogue, pools, after = tuple(self.epilogue), tuple(self.pools), tuple(self.after_pools)
        return Stage(self.domain, self.conv, epilogue, pools, (), self.standalone, after)


def make_plan(
    graph: Graph, kernels: Sequence[Kernel] = PLAIN_KERNELS, after_pools: bool = False
) -> Plan:
    """`after_pools` is whether element-wise nodes after a pool may join its stage."""
    graph = copy_inputs_into_parts(without_last_reshapes(widen_inputs(graph, kernels)))
    convs = convolutions_in(graph, kernels)
    # A normalisation or a pool that every reader has taken into its product needs no stage.
    needed = {
        *graph.outputs,
        *(conv.source for conv in convs.values()),
        *(name for node in graph.nodes if node.name not in convs for name in node.operands),
    }
    drafts: list[_Draft] = []
    parts: dict[str, list[Part]] = {}
    position: dict[str, int] = {}
    deferred = {node.name: node for node in graph.nodes if _widens_a_shortcut(graph, node)}
    for node in (n for n in graph.nodes if n.name in needed and n.name not in deferred):
        latest = len(drafts)
        if node.name in convs:
            drafts.append(_Draft(graph.types[node.name], convs[node.name]))
        elif found := parts_of(node, graph.types, parts):
            parts[node.name] = found
            latest = max(position[part.value] for part in found)
        elif isinstance(node.operation, Rearrange | Resample | TopK | Softmax | DecodeBoxes):
            drafts.append(_Draft(graph.types[node.name], standalone=node))
        elif after_pools and (pooling := _follows_a_pool(drafts, node)) is not None:
            latest = pooling
            drafts[latest].after_pools.append(node)
        else:
            # A node joins the stage that gives its last operand: the others are in memory by then.
            reads = tuple(deferred[x].operands[0] if x in deferred else x for x in node.operands)
            latest = max(position.get(name, -1) for name in reads)
            unfinished = any(name in parts and position[name] == latest for name in reads)
            reader = replace(node, operands=reads)
            if latest < 0 or unfinished or not _can_join(graph, drafts[latest], reader):
                latest = len(drafts)
                drafts.append(_Draft(graph.types[node.operands[0]]))
            draft = drafts[latest]
            draft.epilogue += [deferred[name] for name in node.operands if name in deferred]
            (draft.pools if isinstance(node.operation, Pool) else draft.epilogue).append(node)
        position[node.name] = latest
    return Plan(tuple(graph.inputs), _with_stores(graph, drafts, parts), graph.outputs, graph.types)


def _widens_a_shortcut(graph: Graph, node: Node) -> bool:
    """Such a node runs in its reader's stage, so that the shortcut waits in memory as bytes."""
    reader = graph.only_reader(node.name)
    return (
        isinstance(node.operation, Normalize | Rescale)
        and graph.types[node.operands[0]].format == UINT8
        and not graph.is_pixels(node.operands[0])
        and reader is not None
        and isinstance(reader.operation, Add)
        and graph.types[reader.name].shape == graph.types[node.name].shape
    )


def _follows_a_pool(drafts: list[_Draft], node: Node) -> int | None:
    """The stage whose pooled values are all that an element-wise node reads."""
    if isinstance(node.operation, Pool):
        return None
    for number, draft in enumerate(drafts):
        if draft.pools and {n.name for n in draft.pools + draft.after_pools} >= set(node.operands):
            return number
    return None


def _can_join(graph: Graph, draft: _Draft, node: Node) -> bool:
    if draft.standalone or any(n.name in node.operands for n in draft.pools + draft.after_pools):
        return False
    if len(draft.epilogue) + len(draft.pools) >= _LONGEST_EPILOGUE:
        return False
    if not isinstance(node.operation, Pool):
        return graph.types[node.name].shape == draft.domain.shape
    window = node.operation.window
    if draft.pools:
        first = draft.pools[0].operation
        if not (isinstance(first, Pool) and first.window == window):
            return False
    if not window.is_tiling:
        overlap = window.taps / (window.stride[0] * window.stride[1])
        bearable = window.taps <= MAX_FUSED_TAPS and overlap <= _MAX_RECOMPUTING
        worth_it = bearable and draft.conv is not None and draft.conv.kernel.recomputes(draft.conv)
        return worth_it and _is_only_use(graph, draft, node)
    cheap = isinstance(node.operation, MaxPool) and (not draft.conv or draft.conv.kernel.sums_once)
    if window.taps > MAX_FUSED_TAPS and not cheap:
        return False
    return window.covers(draft.domain.extent) or _is_only_use(graph, draft, node)


def _is_only_use(graph: Graph, draft: _Draft, node: Node) -> bool:
    """Whether nothing but this pool wants any of the stage's values."""
    chain = [*([draft.conv.name] if draft.conv else []), *(n.name for n in draft.epilogue)]
    return chain[-1:] == [node.operands[0]] and all(
        (reader := graph.only_reader(name)) is not None and reader.name == following
        for name, following in zip(chain, [*chain[1:], node.name], strict=True)
    )


def _with_stores(
    graph: Graph, drafts: list[_Draft], parts: dict[str, list[Part]]
) -> tuple[Stage, ...]:
    bare = [draft.without_stores() for draft in drafts]
    in_memory = {name for stage in bare for name in stage.reads}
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
