"""The commands that say how, how fast and where a model runs: `summary`, `bench`, `devices`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from popcnn.cli import options
from popcnn.cli.model_flags import OF_IMAGES, ModelFlags, takes_model
from popcnn.cli.terminal import print_json
from popcnn.tables import format_table

if TYPE_CHECKING:
    from popcnn.plan.summary import StageProfile


@takes_model(without=OF_IMAGES)
def summary(
    flags: ModelFlags,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    json: options.Json = False,
) -> None:
    """Show each stage's precision, kernel, MACs and bytes."""
    model = flags.open()
    table = options.compile_model(model, device, threads, precision).summary()
    if json:
        print_json(table.as_dict())
    else:
        print(table)


@takes_model(without=OF_IMAGES)
def bench(
    flags: ModelFlags,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    batch: options.Batch = 1,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each stage.")] = False,
    json: options.Json = False,
) -> None:
    """Time a model on random input, from NumPy array to NumPy array."""
    from popcnn.runtime.check import random_floats, random_pixels
    from popcnn.timing import median_seconds

    model = flags.open()
    engine = options.compile_model(model, device, threads, precision)
    inputs = random_pixels(model, batch) if model.preprocessing else random_floats(model, batch)
    stages = engine.profile(*inputs) if profile else []
    seconds, summary = median_seconds(lambda: engine(*inputs)), engine.summary()
    if json:
        figures = {"batch": batch, "seconds": seconds, "images_per_second": batch / seconds}
        extra = {"stages": [dataclasses.asdict(stage) for stage in stages]} if profile else {}
        print_json({"device": summary.device, "input": summary.input, **figures, **extra})
        return
    print(f"{summary.device}, {summary.input} input, batch {batch:,}")
    print(f"{seconds * 1e3:,.3f} ms a batch (median), {batch / seconds:,.1f} images a second")
    if profile:
        header = ("stage", "kernel", "ms", "GMAC/s", "of ceiling")
        print(format_table([header, *map(_profile_row, stages)], "<<>>>"))


def _profile_row(stage: StageProfile) -> tuple[str, ...]:
    rate = f"{stage.macs_per_second / 1e9:,.1f}" if stage.macs_per_second else "-"
    share = "-" if stage.share_of_ceiling is None else f"{stage.share_of_ceiling:.0%}"
    return stage.name, stage.kernel, f"{stage.seconds * 1e3:,.4f}", rate, share


def devices(json: options.Json = False) -> None:
    """List the devices, and what a missing one needs."""
    from popcnn.runtime.devices import list_devices

    statuses = list_devices()
    if json:
        print_json([dataclasses.asdict(status) for status in statuses])
    else:
        rows = [(s.name, "ready" if s.available else "missing", s.description) for s in statuses]
        print(format_table(rows, "<<<"))
