import numpy as np

from popcnn.graph.tensor import Kind


def assert_matches_reference(engine, model, inputs):
    """The outputs and every layer agree exactly. `inputs` is an array, or a tuple of them."""
    inputs = inputs if isinstance(inputs, tuple | list) else (inputs,)
    graph = model._network.graph
    expected = model.compile("reference").trace(*inputs)

    outputs = engine(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {"call": list(zip(graph.outputs, outputs, strict=True))}
    # Asking for sums takes a stage off its fastest path, so the bits are also traced alone.
    if bits := [name for name in graph.producers if graph.types[name].kind is Kind.BITS]:
        results["trace of bits"] = engine.trace(*inputs, layers=bits).items()
    results["full trace"] = engine.trace(*inputs).items()

    # Traces first: they name the earliest layer that differs.
    for how, arrays in reversed(results.items()):
        for name, array in arrays:
            message = f"layer {name!r} ({graph.types[name]}) in the {how}"
            np.testing.assert_array_equal(array, expected[name], message, strict=True)
