"""The plain ONNX operators. Each module registers its own."""

from popcnn.formats.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    convolutions,
    exact,
    matrices,
    normalizations,
    pools,
    reductions,
    resizing,
    scattering,
    shapes,
    slices,
)
