"""Groups a graph's nodes into stages."""

from __future__ import annotations

from dataclasses import dataclass, field

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Conv, Dense, MaxPool, Normalize
from popcnn.graph.tensor import Kind, TensorType
from popcnn.graph.window import Window
from popcnn.plan.stage import Plan, Product, Stage, Store

# Sums of this many pixels, or fewer, convert to float32 exactly.
_MAX_PIXEL_FAN_IN = 2**24 // 255


@dataclass
class _Draft:
    domain: TensorType
    product: Product | None = None
    epilogue: list[Node] = field(default_factory=list)
    pools: list[Node] = field(default_factory=list)


def make_plan(graph: Graph) -> Plan:
    products = {
        node.name: _product(graph, node.name, node.operands[0], node.operation)
        for node in graph.nodes
        if isinstance(node.operation, Conv | Dense)
    }
    # A normalisation that every reader has taken into its product needs no stage.
    needed = {
        *graph.outputs,
        *(product.source for product in products.values()),
        *(name for node in graph.nodes if node.name not in products for name in node.operands),
    }
    drafts: list[_Draft] = []
    position: dict[str, int] = {}
    for node in graph.nodes:
        if node.name not in needed:
            continue
        if node.name in products:
            position[node.name] = len(drafts)
            drafts.append(_Draft(graph.types[node.name], products[node.name]))
            continue
        # A node joins the stage that gives its last operand: the others are in memory by then.
        latest = max(position.get(name, -1) for name in node.operands)
        if latest < 0 or not _can_join(graph, drafts[latest], node):
            latest = len(drafts)
            drafts.append(_Draft(graph.types[node.operands[0]]))
        draft = drafts[latest]
        (draft.pools if isinstance(node.operation, MaxPool) else draft.epilogue).append(node)
        position[node.name] = latest
    return Plan(tuple(graph.inputs), _with_stores(graph, drafts), graph.outputs, graph.types)


def _product(graph: Graph, name: str, source: str, operation: Conv | Dense) -> Product:
    window = operation.window if isinstance(operation, Conv) else Window(graph.types[source].extent)
    product = Product(name, source, graph.types[source], operation.weights, window)
    producer = graph.producers.get(source)
    if producer is None or not isinstance(normalize := producer.operation, Normalize):
        return product
    (pixels,) = producer.operands
    one_scale = normalize.scale.min() == normalize.scale.max() > 0
    if (
        graph.types[pixels].kind is Kind.PIXELS
        and one_scale
        and product.fan_in <= _MAX_PIXEL_FAN_IN
    ):
        return Product(name, pixels, graph.types[pixels], operation.weights, window, normalize)
    return product


def _can_join(graph: Graph, draft: _Draft, node: Node) -> bool:
    if any(pool.name in node.operands for pool in draft.pools):
        return False
    if not isinstance(node.operation, MaxPool):
        return graph.types[node.name].shape == draft.domain.shape
    window = node.operation.window
    if draft.pools:
        first = draft.pools[0].operation
        if not (isinstance(first, MaxPool) and first.window == window):
            return False
    if window.stride != window.size or window.pad_before != (0, 0):
        return False  # overlapping windows would compute sums twice
    extent = draft.domain.extent
    pooled = window.output_extent(extent)
    if all(pooled[axis] * window.size[axis] >= extent[axis] for axis in (0, 1)):
        return True
    # The pool drops the last rows or columns, so nothing else may want them.
    chain = [*([draft.product.name] if draft.product else []), *(n.name for n in draft.epilogue)]
    return chain[-1:] == [node.operands[0]] and all(
        (reader := graph.only_reader(name)) is not None and reader.name == following
        for name, following in zip(chain, [*chain[1:], node.name], strict=True)
    )


def _with_stores(graph: Graph, drafts: list[_Draft]) -> tuple[Stage, ...]:
    bare = [Stage(d.domain, d.product, tuple(d.epilogue), tuple(d.pools), ()) for d in drafts]
    in_memory = {name for stage in bare for name in stage.reads}
    stages = []
    for stage in bare:
        stores = [Store(name) for name in stage.values if name in in_memory]
        stores += [Store(name, i) for i, name in enumerate(graph.outputs) if name in stage.values]
        stages.append(
            Stage(stage.domain, stage.product, stage.epilogue, stage.pools, tuple(stores))
        )
    return tuple(stages)
