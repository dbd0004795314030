"""Shortens runs of per-channel steps, such as a scale, a batch norm and a shift."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.tensor import FLOAT32
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.scalings import Segment, segments_of, terms_of
from popcnn.transforms.recognize.sensitivity import sensitive_tensors


def merge_scalings(graph: Graph) -> Graph:
    draft, sensitive = Draft(graph), sensitive_tensors(graph)
    runs: dict[str, list[Node]] = {}
    for node in draft.visit():
        if not _scales(node):
            continue
        run = [*runs.pop(node.operands[0], []), node]
        reader = graph.only_reader(node.name)
        if reader and _scales(reader):
            runs[node.name] = run
            continue
        source = run[0].operands[0]
        segments = segments_of([step.operation for step in run])
        # A threshold takes in any steps when the model is compiled, so merging gains nothing there.
        before_sign = reader and isinstance(reader.operation, ops.Threshold)
        after_floats = ops.is_conv(draft.operation(source), FLOAT32)
        if node.name not in sensitive and (after_floats or not before_sign) and len(run) > 1:
            segments = [segment.merged(graph.types[source].channels) for segment in segments]
        if reader and isinstance(reader.operation, ops.Quantize):
            segments[-1] = _unsaturated(segments[-1], reader.operation)
        steps = [operation for segment in segments for operation in segment.operations()]
        if draft.types[source].format != FLOAT32 and not (
            steps and isinstance(steps[0], ops.Affine | ops.Normalize)
        ):
            steps.insert(0, ops.AsFloat())
        if len(steps) < len(run):
            draft.define_chain(node.name, steps, source)
    return draft.finish()


def _scales(node: Node) -> bool:
    return isinstance(node.operation, ops.Clip) or terms_of(node.operation) is not None


def _unsaturated(segment: Segment, quantize: ops.Quantize) -> Segment:
    """Without the limits that a byte has anyway."""
    if segment.clip is None or quantize.factor != 1:
        return segment
    low, high = segment.clip.low, segment.clip.high
    low = None if low is None or np.rint(low) + quantize.zero <= 0 else low
    high = None if high is None or np.rint(high) + quantize.zero >= 255 else high
    return replace(segment, clip=None if low is None and high is None else ops.Clip(low, high))
