"""Compiles a model that a reader accepted, runs it, and holds it to the reference."""

import os
import zlib
from dataclasses import replace
from unittest import mock

import numpy as np

import popcnn
from popcnn.backends.cpu import memory
from popcnn.backends.cpu.target import INSTRUCTION_SETS
from popcnn.graph import operations as ops
from popcnn.graph.expressions import is_exact
from popcnn.graph.file import network_bytes
from popcnn.graph.network import padding_of, steps_of
from popcnn.graph.tensor import FLOAT32
from popcnn.runtime.model import network_of
from tests.backends.cpu.guards import Guards

# A larger model is compiled, but not run: it may rightly take long, or more memory than the cap.
_MOST_VALUES, _MOST_STEPS = 2**19, 2**27
_ROUNDING = (
    ops.Conv,
    *(ops.MeanPool, ops.Resample, ops.Softmax, ops.DecodeBoxes),
)


def fingerprint(model):
    return zlib.crc32(network_bytes(network_of(model)))


def exercise(model, counts):
    """All that is drawn follows from the model, so that a file repeats its finding."""
    random, guards = np.random.default_rng(fingerprint(model)), Guards()
    guards.at_start = random.random() < 0.3
    isa = random.choice([*INSTRUCTION_SETS, "", "", "", ""])
    if model.preprocessing and random.random() < 0.5:
        model = popcnn.Model(replace(network_of(model), preprocessing=None))
    with (
        mock.patch.dict(os.environ, POPCNN_ISA=isa),
        mock.patch.object(memory, "allocate", guards.allocate),
    ):
        engine = model.compile("cpu", threads=1)
        str(engine.summary())
        counts["compiled"] += 1
        if _is_small(network_of(model).graph):
            _compare(model, engine, [guards.copy(x) for x in _inputs(model, random)])
            guards.check()
            counts["run"] += 1


def _is_small(graph):
    values = sum(x.size for x in graph.types.values())
    values += sum(padding_of(node, graph) for node in graph.nodes)
    steps = sum(steps_of(node, graph) for node in graph.nodes)
    return values <= _MOST_VALUES and steps <= _MOST_STEPS


def _inputs(model, random):
    network, batch = network_of(model), random.choice([1, 2, 5])
    drawn = [random.integers(0, 256, (batch, *shape), np.uint8) for shape in model.input_shapes]
    if network.preprocessing:
        return [np.moveaxis(drawn[0], 1, -1)]
    floats = [(x.astype(np.float32) - 128) / 64 for x in drawn]
    if interface := network.interface:
        shapes = [(batch, *port.shape[interface.has_batch :]) for port in interface.inputs]
        if interface.inputs[0].scale and random.random() < 0.5:
            floats = [
                x.view(port.dtype) if port.scale else x / 64
                for x, port in zip(drawn, interface.inputs, strict=True)
            ]
        return [np.resize(x, shape) for x, shape in zip(floats, shapes, strict=True)]
    return floats


def _compare(model, engine, inputs):
    """Results may differ only from a layer on whose floats the devices round differently."""
    reference, graph = model.compile("reference"), network_of(model).graph
    with np.errstate(all="ignore"):
        found, wanted = (run(*inputs) for run in (engine, reference))
        pairs = zip(found, wanted, strict=True) if isinstance(found, tuple) else [(found, wanted)]
        if all(_agree(*pair, tolerance=1e-4) for pair in pairs):
            return
        found, wanted = engine.trace(*inputs), reference.trace(*inputs)
    first = next((x for x in graph.nodes if not _agree(found[x.name], wanted[x.name])), None)
    assert first, "the outputs differ from the reference's, but no layer of the trace does"
    assert _rounds(first, graph), f"layer {first.name!r} differs from the reference"


def _agree(found, wanted, tolerance=0):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    if found.dtype.kind != "f" or not tolerance:
        return np.array_equal(found, wanted, equal_nan=True)
    return np.allclose(found, wanted, tolerance, tolerance, equal_nan=True)


def _rounds(node, graph):
    operation = node.operation
    is_smooth = isinstance(operation, ops.Elementwise) and not is_exact(operation.expression)
    is_float = graph.types[node.name].format == FLOAT32
    return is_float and (isinstance(operation, _ROUNDING) or is_smooth)
