from unittest import mock

import numpy as np

from benchmarks.compare import assert_close
from popcnn.backends.cpu.codegen import compiler
from popcnn.graph.tensor import BINARY
from popcnn.runtime.model import network_of


def precisions(model):
    """The own formats of its convolutions and dense layers, as a summary names them."""
    return [stage.precision for stage in model.compile("reference").summary().stages if stage.macs]


def _trace(engine, inputs, layers=None):
    """LLVM takes a third of the time without its optimiser, which plain calls still go through."""
    with mock.patch.object(compiler, "OPTIMIZATION_LEVEL", 0):
        return engine.trace(*inputs, layers=layers)


def assert_matches_reference(engine, model, inputs):
    """The outputs and every layer agree exactly. `inputs` is an array, or a tuple of them."""
    inputs = inputs if isinstance(inputs, tuple | list) else (inputs,)
    graph = network_of(model).graph
    expected = model.compile("reference").trace(*inputs)

    outputs = engine(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {"call": list(zip(graph.outputs, outputs, strict=True))}
    # Asking for sums takes a stage off its fastest path, so the bits are also traced alone.
    if bits := [name for name in graph.producers if graph.types[name].format == BINARY]:
        results["trace of bits"] = _trace(engine, inputs, bits).items()
    results["full trace"] = _trace(engine, inputs).items()

    # Traces first: they name the earliest layer that differs.
    for how, arrays in reversed(results.items()):
        for name, array in arrays:
            message = f"layer {name!r} ({graph.types[name]}) in the {how}"
            np.testing.assert_array_equal(array, expected[name], message, strict=True)


def assert_close_to_reference(engine, model, inputs, tolerance=5e-6):
    """The outputs and every layer agree to float32 accuracy."""
    expected = model.compile("reference").trace(*inputs)
    for name, array in _trace(engine, inputs).items():
        assert_close(array, expected[name], f"layer {name!r} in the trace", tolerance)
    outputs = engine(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for name, array in zip(network_of(model).graph.outputs, outputs, strict=True):
        assert_close(array, expected[name], f"output {name!r}", tolerance)
