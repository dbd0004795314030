"""What runs where, why, and how fast, told from the very plan that was compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.tensor import FLOAT32, INT8, UINT8
from popcnn.graph.weights import Weights
from popcnn.plan.convolutions import Convolution
from popcnn.plan.notes import formats_of, why_wider
from popcnn.plan.stage import Plan, Stage
from popcnn.tables import format_table, printable


@dataclass(frozen=True)
class KernelChoice:
    """A back end's account of one stage. `reason` says why it is off the fast path, if it is."""

    kernel: str
    reason: str = ""


@dataclass(frozen=True)
class StageSummary:
    name: str
    steps: tuple[str, ...]
    shape: tuple[int, ...]
    precision: str
    kernel: str
    macs: int
    parameter_bytes: int
    note: str


@dataclass(frozen=True)
class Summary:
    """Prints as a table. Figures are for one image."""

    device: str
    input: str  # the form of input that these stages take
    stages: tuple[StageSummary, ...]

    @property
    def macs(self) -> int:
        return sum(stage.macs for stage in self.stages)

    @property
    def parameter_bytes(self) -> int:
        return sum(stage.parameter_bytes for stage in self.stages)

    def as_dict(self) -> dict[str, Any]:
        totals = {"macs": self.macs, "parameter_bytes": self.parameter_bytes}
        return dataclasses.asdict(self) | totals

    def __str__(self) -> str:
        rows = [("stage", "steps", "output", "precision", "kernel", "MACs", "bytes")]
        for stage in self.stages:
            shape = "x".join(map(str, stage.shape))
            texts = (stage.name, " ".join(stage.steps), shape, stage.precision)
            rows.append((*texts, stage.kernel, f"{stage.macs:,}", f"{stage.parameter_bytes:,}"))
        rows.append(("total", "", "", "", "", f"{self.macs:,}", f"{self.parameter_bytes:,}"))
        notes = [printable(f"{stage.name}: {stage.note}") for stage in self.stages if stage.note]
        return "\n".join(
            [f"{self.device}, {self.input} input", format_table(rows, "<<<<<>>"), *notes]
        )


def summarize(plan: Plan, device: str, choices: Sequence[KernelChoice]) -> Summary:
    stages = tuple(
        StageSummary(
            name=stage_name(stage),
            steps=_steps(stage),
            shape=plan.types[stage.values[-1]].shape,
            precision=_precision(stage.conv),
            kernel=choice.kernel,
            macs=stage.macs,
            parameter_bytes=_parameter_bytes(stage),
            note="; ".join(filter(None, [_note(plan, stage), choice.reason])),
        )
        for stage, choice in zip(plan.stages, choices, strict=True)
    )
    return Summary(device, plan.types[plan.inputs[0]].format.name, stages)


def stage_name(stage: Stage) -> str:
    """The first of its layers, less any suffix such as `.sums`."""
    return stage.values[0].removesuffix(".sums")


def _precision(conv: Convolution | None) -> str:
    if conv is None:
        return "-"
    if conv.kernel.is_few_bit:
        return formats_of(conv)
    input, weights = conv.kernel.input, conv.kernel.weights
    # The field calls uint8 by int8 "int8".
    return f"{(INT8 if (input, weights) == (UINT8, INT8) else input).name} x {weights.name}"


def _steps(stage: Stage) -> tuple[str, ...]:
    steps = [_step(node.operation) for node in stage.nodes]
    if stage.conv is None:
        return tuple(steps)
    height, width = stage.conv.window.size
    conv = f"{'depthwise' if stage.conv.is_depthwise else 'conv'}{height}x{width}"
    if stage.conv.source_pool:
        return ("maxpool", conv, *steps)
    return (conv if len(stage.domain.shape) == 3 else "dense", *steps)


def _step(operation: ops.Operation) -> str:
    match operation:
        case ops.Clip(0, None):
            return "relu"
        case ops.Activation(function) | ops.Combine(function) | ops.WithConstant(function):
            return function
    return type(operation).__name__.lower()


def _parameter_bytes(stage: Stage) -> int:
    fields = [value for node in stage.nodes for value in vars(node.operation).values()]
    if conv := stage.conv:
        fields += [conv.weights, conv.bias if conv.weights.format == FLOAT32 else None]
    return sum(value.nbytes for value in fields if isinstance(value, np.ndarray | Weights))


def _note(plan: Plan, stage: Stage) -> str:
    if stage.conv:
        return why_wider(plan, stage.conv)
    reads_inputs = set(stage.loads) <= set(plan.inputs)
    return "" if stage.standalone or reads_inputs else "not fused with a convolution"


@dataclass(frozen=True)
class StageTime:
    seconds: float  # for the whole batch
    ceiling: float | None  # MACs a second that the stage's instruction can reach on this device


@dataclass(frozen=True)
class StageProfile:
    name: str
    kernel: str
    seconds: float
    macs_per_second: float
    share_of_ceiling: float | None  # None for a stage with no convolution


def profile_stages(
    plan: Plan, choices: Sequence[KernelChoice], times: Sequence[StageTime], batch: int
) -> list[StageProfile]:
    profiles = []
    for stage, choice, time in zip(plan.stages, choices, times, strict=True):
        rate = stage.macs * batch / time.seconds
        share = rate / time.ceiling if time.ceiling else None
        profiles.append(StageProfile(stage_name(stage), choice.kernel, time.seconds, rate, share))
    return profiles
