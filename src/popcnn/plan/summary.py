"""What runs where, told from the very plan that was compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from popcnn.graph.operations import Activation, Clip, Combine, Operation, WithConstant
from popcnn.graph.tensor import Kind
from popcnn.plan.products import NumberProduct, Product, SignProduct
from popcnn.plan.reasons import stage_note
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
            precision=_precision(stage.product),
            kernel=choice.kernel,
            macs=stage.macs,
            parameter_bytes=_parameter_bytes(stage),
            note="; ".join(filter(None, [stage_note(plan, stage), choice.reason])),
        )
        for stage, choice in zip(plan.stages, choices, strict=True)
    )
    return Summary(device, plan.types[plan.inputs[0]].kind.value, stages)


def stage_name(stage: Stage) -> str:
    """The first of its layers, less any suffix such as `.sums`."""
    return stage.values[0].removesuffix(".sums")


def _precision(product: Product | None) -> str:
    if product is None:
        return "-"
    weights = Kind.BITS if isinstance(product, SignProduct) else product.precision
    return f"{product.precision.value} x {weights.value}"


def _steps(stage: Stage) -> tuple[str, ...]:
    steps = [_step(node.operation) for node in stage.nodes]
    if stage.product is None:
        return tuple(steps)
    height, width = stage.product.window.size
    depthwise = isinstance(stage.product, NumberProduct) and stage.product.is_depthwise
    conv = f"{'depthwise' if depthwise else 'conv'}{height}x{width}"
    if isinstance(stage.product, NumberProduct) and stage.product.source_pool:
        return ("maxpool", conv, *steps)
    return (conv if len(stage.domain.shape) == 3 else "dense", *steps)


def _step(operation: Operation) -> str:
    match operation:
        case Clip(0, None):
            return "relu"
        case Activation(function) | Combine(function) | WithConstant(function):
            return function
    return type(operation).__name__.lower()


def _parameter_bytes(stage: Stage) -> int:
    fields = [value for node in stage.nodes for value in vars(node.operation).values()]
    if isinstance(stage.product, SignProduct):
        fields.append(stage.product.weights.packed)
    elif stage.product and stage.product.from_signs:
        fields.append(np.packbits(stage.product.weights > 0))
    elif stage.product:
        fields += [stage.product.weights, stage.product.bias]
    return sum(value.nbytes for value in fields if isinstance(value, np.ndarray))
