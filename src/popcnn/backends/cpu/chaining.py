"""Which depthwise stages run inside the 1x1 product after them.

The product then computes each tile of its input just before it multiplies it, so that map never
leaves the cache; and while it multiplies, it fetches the depthwise stage's next rows.
"""

from __future__ import annotations

import math
from collections import Counter
from itertools import pairwise

from popcnn.backends.cpu.ir import F32
from popcnn.backends.cpu.memory import UNCACHED_BYTES
from popcnn.graph.tensor import BINARY, FLOAT32
from popcnn.graph.window import Window
from popcnn.plan.stage import Plan, Stage, Store

_LEAST_PIXELS = 1024  # or there would be too few tiles for the threads
_MOST_STEPS = 4  # of the depthwise stage's epilogue


def chained_stages(plan: Plan) -> frozenset[int]:
    """The numbers of the stages that the next one runs."""
    readers = Counter(name for stage in plan.stages for name in stage.reads)
    return frozenset(
        number
        for number, (first, second) in enumerate(pairwise(plan.stages))
        if _is_large_depthwise(first)
        and (source := _pointwise_source(second)) is not None
        and first.stores == (Store(source),)
        and readers[source] == 1
    )


def _is_large_depthwise(stage: Stage) -> bool:
    conv, domain = stage.conv, stage.domain
    return (
        conv is not None
        and conv.kernel.weights != BINARY
        and conv.is_depthwise
        and conv.kernel.input == FLOAT32
        and conv.source_type.size * F32.size >= UNCACHED_BYTES
        and math.prod(domain.extent) >= _LEAST_PIXELS
        and len(stage.epilogue) <= _MOST_STEPS
        and not (stage.pools or stage.loads)
    )


def _pointwise_source(stage: Stage) -> str | None:
    conv = stage.conv
    if (conv is None or conv.kernel.weights == BINARY) or conv.kernel.input != FLOAT32:
        return None
    is_pointwise = conv.window == Window((1, 1)) and conv.groups == 1
    return conv.source if is_pointwise else None
