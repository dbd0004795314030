"""Finds the binary and int8 layers in a graph of plain float arithmetic.

An ONNX file or a PyTorch module does not say that a layer is binary. It holds float32 operations
whose values happen to be few:

    y = conv(where(x >= 0, 1.0, -1.0), weights)      # every weight is +alpha or -alpha

Recognition turns that into operations on narrow formats, which give the same answers:

    y.bits = Threshold(x)                            # binary
    y.sums = Conv(y.bits, signs of the weights)      # integers
    y      = Affine(y.sums, alpha, bias)             # float32 again

People write a sign or a quantizer in dozens of ways, so there is no pattern for each. The graph's
own arithmetic is run on a small table of the values that a tensor can take, and whatever gives two
values is a sign. The work has three parts:

1. `canonicalize.py` removes differences of spelling, such as the straight-through estimator.
2. `lowering.py` walks the graph and does the recognition itself:
   - A comparison or a rounding starts a `Quantizer` (`quantizers.py`): a table of thresholds on one
     float tensor, with the value between each two. Each element-wise step after it updates the
     table, and the graph is not yet changed.
   - When something else reads the tensor, it gets `Levels` (`levels.py`): new nodes that compute it
     as binary or uint8, and the float value that each level stands for.
   - A convolution that reads levels, with weights that are integers times a scale, then sums
     integers (`low_bit_convolutions.py`). The float nodes that nothing reads any more drop out.
3. The rest saves time: quantizers move before max pools, and `scalings.py` merges the scales and
   biases that are left.
"""

from __future__ import annotations

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.graph import Graph
from popcnn.transforms.recognize.canonicalize import canonicalize
from popcnn.transforms.recognize.lowering import lower_to_integers
from popcnn.transforms.recognize.scalings import fold_scalings_into_filters, merge_scalings
from popcnn.transforms.thresholds import quantize_before_pools


def recognize(graph: Graph, zero_sign: int | None = None) -> Graph:
    """A graph with the same outputs, up to float rounding, that computes in binary and int8.

    `zero_sign` is what a bare sign gives for 0 in place of 0, so that one bit holds it.
    """
    if zero_sign not in (None, 1, -1):
        raise ModelError(f"zero_sign is +1 or -1, not {zero_sign!r}")
    with np.errstate(all="ignore"):  # a rule whose constants overflow sees that, and gives up
        graph = canonicalize(graph)
        graph = lower_to_integers(graph, zero_sign)
        graph = quantize_before_pools(graph)
        graph = merge_scalings(graph)
        return fold_scalings_into_filters(graph)
