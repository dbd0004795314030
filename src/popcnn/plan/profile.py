"""Measured stage times, set against what the device can do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice, stage_name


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
    share_of_ceiling: float | None  # None for a stage with no product


def profile_stages(
    plan: Plan, choices: Sequence[KernelChoice], times: Sequence[StageTime], batch: int
) -> list[StageProfile]:
    profiles = []
    for stage, choice, time in zip(plan.stages, choices, times, strict=True):
        rate = stage.macs * batch / time.seconds
        share = rate / time.ceiling if time.ceiling else None
        profiles.append(StageProfile(stage_name(stage), choice.kernel, time.seconds, rate, share))
    return profiles
