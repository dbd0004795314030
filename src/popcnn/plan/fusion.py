"""Groups a graph's nodes into stages."""

from __future__ import annotations

from collections.abc import Callable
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
from popcnn.graph.tensor import Kind, TensorType
from popcnn.graph.window import MAX_FUSED_TAPS
from popcnn.plan.ends import copy_inputs_into_glue, without_last_reshapes
from popcnn.plan.parts import Part, parts_of
from popcnn.plan.products import NumberProduct, Product, TakesInPool, products_in
from popcnn.plan.stage import Plan, Stage, Store

_MAX_RECOMPUTING = 2.25  # as for a 3x3 pool of stride 2
_LONGEST_EPILOGUE = 64  # a compiler's time grows faster than a kernel's length


@dataclass(frozen=True)
class Fusing:
    """What a back end can fuse beyond the rest."""

    after_pools: bool = False
    # Whether a product is so cheap that overlapping windows of a pool had better compute it again.
    recomputes: Callable[[Product], bool] = lambda _: False
    takes_in_pool: TakesInPool = lambda *_: False


@dataclass
class _Draft:
    domain: TensorType
    product: Product | None = None
    routine: Node | None = None
    epilogue: list[Node] = field(default_factory=list)
    pools: list[Node] = field(default_factory=list)
    after_pools: list[Node] = field(default_factory=list)

    def without_stores(self) -> Stage:
        epilogue, pools, after = tuple(self.epilogue), tuple(self.pools), tuple(self.after_pools)
        return Stage(self.domain, self.product, epilogue, pools, (), self.routine, after)


def make_plan(graph: Graph, fusing: Fusing | None = None) -> Plan:
    fusing = fusing or Fusing()
    graph = copy_inputs_into_glue(without_last_reshapes(graph))
    products = products_in(graph, fusing.takes_in_pool)
    # A normalisation or a pool that every reader has taken into its product needs no stage.
    needed = {
        *graph.outputs,
        *(product.source for product in products.values()),
        *(name for node in graph.nodes if node.name not in products for name in node.operands),
    }
    drafts: list[_Draft] = []
    parts: dict[str, list[Part]] = {}
    position: dict[str, int] = {}
    deferred = {node.name: node for node in graph.nodes if _widens_a_shortcut(graph, node)}
    for node in (n for n in graph.nodes if n.name in needed and n.name not in deferred):
        latest = len(drafts)
        if node.name in products:
            drafts.append(_Draft(graph.types[node.name], products[node.name]))
        elif found := parts_of(node, graph.types, parts):
            parts[node.name] = found
            latest = max(position[part.value] for part in found)
        elif isinstance(node.operation, Rearrange | Resample | TopK | Softmax | DecodeBoxes):
            drafts.append(_Draft(graph.types[node.name], routine=node))
        elif fusing.after_pools and (pooling := _follows_a_pool(drafts, node)) is not None:
            latest = pooling
            drafts[latest].after_pools.append(node)
        else:
            # A node joins the stage that gives its last operand: the others are in memory by then.
            reads = tuple(deferred[x].operands[0] if x in deferred else x for x in node.operands)
            latest = max(position.get(name, -1) for name in reads)
            unfinished = any(name in parts and position[name] == latest for name in reads)
            reader = replace(node, operands=reads)
            if latest < 0 or unfinished or not _can_join(graph, drafts[latest], reader, fusing):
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
        and graph.types[node.operands[0]].kind is Kind.BYTES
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


def _can_join(graph: Graph, draft: _Draft, node: Node, fusing: Fusing) -> bool:
    if draft.routine or any(n.name in node.operands for n in draft.pools + draft.after_pools):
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
        worth_it = bearable and draft.product is not None and fusing.recomputes(draft.product)
        return worth_it and _is_only_use(graph, draft, node)
    cheap = isinstance(node.operation, MaxPool) and not isinstance(draft.product, NumberProduct)
    if window.taps > MAX_FUSED_TAPS and not cheap:
        return False
    return window.covers(draft.domain.extent) or _is_only_use(graph, draft, node)


def _is_only_use(graph: Graph, draft: _Draft, node: Node) -> bool:
    """Whether nothing but this pool wants any of the stage's values."""
    chain = [*([draft.product.name] if draft.product else []), *(n.name for n in draft.epilogue)]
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
