"""The products that a stage can start with. A dense layer's window is its whole input."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from popcnn.graph.bits import Signs
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import ByteProduct, Conv, Dense, FloatProduct, MaxPool, Normalize
from popcnn.graph.operations.products import WidenedSigns
from popcnn.graph.tensor import LARGEST_FLOAT, Array, Kind, TensorType
from popcnn.graph.window import Window

# Sums of this many pixels, or fewer, convert to float32 exactly.
MAX_PIXEL_FAN_IN = 2**24 // 255


@dataclass(frozen=True, eq=False)
class SignProduct:
    """A convolution with +-1 filters."""

    name: str  # of its sums
    source: str  # bits, pixels, or numbers that count as float32
    source_type: TensorType
    weights: Signs  # (out, height, width, in / groups)
    window: Window
    normalize: Normalize | None = None  # of pixels; its scale is positive and the same throughout
    pad_value: int = 0
    groups: int = 1

    @property
    def fan_in(self) -> int:
        return math.prod(self.weights.shape[1:])

    @property
    def precision(self) -> Kind:
        """BITS, PIXELS or FLOAT: what the filters multiply."""
        if self.normalize is not None:
            return Kind.PIXELS
        return Kind.BITS if self.source_type.kind is Kind.BITS else Kind.FLOAT


@dataclass(frozen=True, eq=False)
class NumberProduct:
    """Floats by float32 filters, plus a bias; or bytes less their `zero` by int8 filters."""

    name: str
    source: str
    source_type: TensorType
    weights: Array  # (out, height, width, in / groups)
    window: Window
    groups: int = 1
    bias: Array | None = None  # for floats
    zero: int = 0  # for bytes
    normalize: Normalize | None = None  # if set, the source is pixels, and this makes the floats
    from_signs: bool = False  # the model holds +-1 filters, for which the device has no kernel
    source_pool: Window | None = None  # if set, the filters meet the source's maxima under it

    @property
    def fan_in(self) -> int:
        return math.prod(self.weights.shape[1:])

    @property
    def precision(self) -> Kind:
        """FLOAT or BYTES."""
        return Kind.BYTES if self.bias is None else Kind.FLOAT

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.source_type.channels == len(self.weights)


Product = SignProduct | NumberProduct
# Whether a float product computes the max pool before it as it reads.
TakesInPool = Callable[[NumberProduct, Window], bool]


def products_in(graph: Graph, takes_in_pool: TakesInPool) -> dict[str, Product]:
    return {
        node.name: _with_source_pool(graph, product, takes_in_pool)
        for node in graph.nodes
        if (product := _product_of(graph, node))
    }


def _product_of(graph: Graph, node: Node) -> Product | None:
    """A node's product, which reads pixels in place of their normalisation where it can."""
    name, source, operation = node.name, node.operands[0], node.operation
    tensor = graph.types[source]
    whole = Window(tensor.extent)
    pixels, normalize = _pixels_behind(graph, source)
    from_signs = isinstance(operation, WidenedSigns)
    match operation:
        case ByteProduct(weights, zero, window, groups):
            shape = (tensor, weights, window or whole, groups)
            return NumberProduct(name, source, *shape, zero=zero, from_signs=from_signs)
        case FloatProduct(weights, bias, window, groups):
            shape = (graph.types[pixels], weights, window or whole, groups)
            return NumberProduct(
                name, pixels, *shape, bias, normalize=normalize, from_signs=from_signs
            )
        case Conv(signs) | Dense(signs):
            conv = operation if isinstance(operation, Conv) else Conv(signs, whole)
            if normalize and _sums_pixels(normalize, math.prod(signs.shape[1:])):
                return SignProduct(name, pixels, graph.types[pixels], signs, conv.window, normalize)
            return SignProduct(
                name, source, tensor, signs, conv.window, None, conv.pad_value, conv.groups
            )
    return None


def _sums_pixels(normalize: Normalize, fan_in: int) -> bool:
    """Whether the mean and the scale can be applied to the sum. The means' total must be finite."""
    one_scale = normalize.scale.min() == normalize.scale.max() > 0
    is_finite = float(abs(normalize.mean).max()) * fan_in <= LARGEST_FLOAT
    return bool(one_scale and is_finite and fan_in <= MAX_PIXEL_FAN_IN)


def _with_source_pool(graph: Graph, product: Product, takes_in_pool: TakesInPool) -> Product:
    node = graph.producers.get(product.source)
    if (
        isinstance(product, NumberProduct)
        and product.precision is Kind.FLOAT
        and node is not None
        and isinstance(node.operation, MaxPool)
        and graph.only_reader(node.name)
        and takes_in_pool(product, node.operation.window)
    ):
        (source,), pool = node.operands, node.operation.window
        return replace(product, source=source, source_type=graph.types[source], source_pool=pool)
    return product


def _pixels_behind(graph: Graph, name: str) -> tuple[str, Normalize | None]:
    node = graph.producers.get(name)
    if (
        node
        and isinstance(node.operation, Normalize)
        and graph.types[node.operands[0]].kind is Kind.PIXELS
    ):
        return node.operands[0], node.operation
    return name, None
