"""The convolution that a stage starts with, and its kernel from a back end's table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import (
    BINARY,
    FLOAT32,
    INT8,
    LARGEST_FLOAT,
    UINT8,
    Array,
    Format,
    TensorType,
)
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window

# Sums of this many pixels, or fewer, convert to float32 exactly.
MAX_PIXEL_FAN_IN = 2**24 // 255
# The inputs of the kernels that can take such a tensor. Other integers go as floats.
_WIDENINGS = {BINARY: (BINARY, UINT8, FLOAT32), UINT8: (UINT8,)}


@dataclass(frozen=True, eq=False)
class Kernel:
    """A row of a back end's table. A convolution gets the first row that can run it.

    A row takes narrower operands than its own too, so a table ends with int8 and float32.
    """

    input: Format
    weights: Format
    accepts: Callable[[Convolution], bool] = lambda _: True
    # Whether it reads pixels in place of their normalisation. With uint8 input it takes only
    # those, and applies the mean and the scale to their sums.
    takes_pixels: bool = False
    # Whether it computes each sum once. Its results may then overwrite a shortcut, and it can take
    # in a max pool of any size.
    sums_once: bool = False
    # Whether a large max pool had better be a stage of its own all the same.
    leaves_large_pools: bool = False
    # Whether it takes only operands of a few bits, which it multiplies at their own widths.
    is_few_bit: bool = False
    # Whether integer sums that a later stage adds had better wait as they are, and be scaled there.
    narrows_sums: bool = False
    # Whether it is so cheap that the overlapping windows of a pool had better compute it again.
    recomputes: Callable[[Convolution], bool] = lambda _: False
    # Whether it computes the max pool before it as it reads.
    takes_in_pool: Callable[[Convolution, Window], bool] = lambda *_: False


# For the reference, whose summary names each layer's own formats.
PLAIN_KERNELS = (
    Kernel(BINARY, BINARY, sums_once=True),
    Kernel(UINT8, BINARY, takes_pixels=True, sums_once=True),
    Kernel(FLOAT32, BINARY, sums_once=True),
    Kernel(UINT8, INT8, lambda conv: conv.is_few_bit, is_few_bit=True),
    Kernel(UINT8, INT8),
    Kernel(FLOAT32, FLOAT32, takes_pixels=True),
)


@dataclass(frozen=True, eq=False)
class Convolution:
    """A `Conv` with its kernel. A dense layer's window is its whole input."""

    name: str  # of its sums
    source: str
    source_type: TensorType
    kernel: Kernel
    weights: Weights  # (out, height, width, in / groups), as the model holds them
    window: Window
    groups: int = 1
    bias: Array | None = None  # for a float32 kernel
    zero: int = 0
    pad_value: int = 0
    normalize: ops.Normalize | None = None  # if set, the source is pixels
    source_pool: Window | None = None  # if set, the filters meet the source's maxima under it

    @cached_property
    def filters(self) -> Array:
        """The weights as the kernel multiplies them: int8 or float32."""
        dtype = np.float32 if self.kernel.weights == FLOAT32 else np.int8
        return self.weights.values().astype(dtype, copy=False)

    @property
    def fan_in(self) -> int:
        return self.weights.fan_in

    @cached_property
    def largest_sum(self) -> int:
        """In magnitude, for unsigned input."""
        return int(self.source_type.format.distance_from(self.zero) * self.weights.largest_total())

    @property
    def is_few_bit(self) -> bool:
        """Whether its input is unsigned, and both it and the weights are of a few bits."""
        input, weights = self.source_type.format, self.weights.format
        return input.is_unsigned and input.is_few_bit and weights.is_few_bit

    @property
    def is_plain(self) -> bool:
        return self.groups == 1 and self.window.dilation == (1, 1)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.source_type.channels == self.weights.shape[0]


def widen_inputs(graph: Graph, kernels: Sequence[Kernel]) -> Graph:
    """Converts each convolution's input to the format that its kernel takes."""
    rewriter = Rewriter(graph)
    for node in rewriter.visit():
        if isinstance(node.operation, ops.Conv):
            conv = _with_kernel(graph, node, node.operation, kernels)
            given, wanted = conv.source_type.format, conv.kernel.input
            if conv.normalize is None and wanted != _held_as(given):
                steps = _widened(node.operation, given, wanted)
                rewriter.define_chain(node.name, steps, conv.source)
    return rewriter.finish()


def convolutions_in(graph: Graph, kernels: Sequence[Kernel]) -> dict[str, Convolution]:
    return {
        node.name: _with_source_pool(graph, _with_kernel(graph, node, node.operation, kernels))
        for node in graph.nodes
        if isinstance(node.operation, ops.Conv)
    }


def _with_kernel(graph: Graph, node: Node, op: ops.Conv, kernels: Sequence[Kernel]) -> Convolution:
    (source,) = node.operands
    tensor = graph.types[source]
    window = op.window or Window(tensor.extent)
    for kernel in kernels:
        if not kernel.weights.holds(op.weights.format):
            continue
        conv = Convolution(node.name, source, tensor, kernel, op.weights, window, op.groups)
        conv = replace(conv, zero=op.zero, pad_value=op.pad_value)
        if kernel.weights == FLOAT32:
            conv = replace(conv, bias=np.resize(op.bias, op.weights.shape[0]))  # or zeros
        if kernel.takes_pixels:
            conv = _reading_pixels(graph, conv)
        if _takes_input(conv) and kernel.accepts(conv):
            return conv
    raise AssertionError("a table of kernels must end with int8 and float32")


def _reading_pixels(graph: Graph, conv: Convolution) -> Convolution:
    """If its source is normalised pixels, it reads the pixels themselves."""
    match graph.producers.get(conv.source):
        case Node(_, ops.Normalize() as normalize, (pixels,)) if graph.is_pixels(pixels):
            return replace(
                conv, source=pixels, source_type=graph.types[pixels], normalize=normalize
            )
    return conv


def _takes_input(conv: Convolution) -> bool:
    """Whether its kernel can take its input, as that is or widened."""
    if conv.kernel.takes_pixels and conv.kernel.input == UINT8:
        return conv.normalize is not None and _can_sum_pixels(conv.normalize, conv.fan_in)
    given = FLOAT32 if conv.normalize else _held_as(conv.source_type.format)
    return conv.kernel.input in _WIDENINGS.get(given, (FLOAT32,))


def _held_as(format: Format) -> Format:
    return UINT8 if format.is_unsigned else format


def _can_sum_pixels(normalize: ops.Normalize, fan_in: int) -> bool:
    """Whether the mean and the scale can be applied to the sum. The means' total must be finite."""
    one_scale = normalize.scale.min() == normalize.scale.max() > 0
    is_finite = float(abs(normalize.mean).max()) * fan_in <= LARGEST_FLOAT
    return bool(one_scale and is_finite and fan_in <= MAX_PIXEL_FAN_IN)


def _widened(conv: ops.Conv, given: Format, wanted: Format) -> list[ops.Operation]:
    """Steps with the same results, in which the convolution's input has the `wanted` format."""
    if given != BINARY:
        return [ops.AsFloat(), conv]
    to_integers = ops.Truncate(int(conv.weights.largest_total()))
    if wanted == FLOAT32:
        return [ops.AsFloat(), conv, to_integers]
    # Bits become 0 and 2. The padding is the zero point, so that is `1 + pad_value`.
    on_uint8 = replace(conv, zero=1 + conv.pad_value, pad_value=0)
    steps = [ops.AsFloat(), ops.Quantize(1.0, 1, high=2), on_uint8]
    if conv.pad_value:
        totals = conv.pad_value * conv.weights.values().sum(axis=(1, 2, 3), dtype=np.float32)
        steps += [ops.Affine(np.ones_like(totals), totals), to_integers]
    return steps


def _with_source_pool(graph: Graph, conv: Convolution) -> Convolution:
    node = graph.producers.get(conv.source)
    if (
        node is not None
        and isinstance(node.operation, ops.MaxPool)
        and graph.only_reader(node.name)
        and conv.kernel.takes_in_pool(conv, node.operation.window)
    ):
        (source,), pool = node.operands, node.operation.window
        return replace(conv, source=source, source_type=graph.types[source], source_pool=pool)
    return conv
