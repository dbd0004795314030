"""The test accuracy of integer training, beside its float32 twin's on the same schedule.

    python -m benchmarks.integer.accuracy --data DIR [--net resnet20] [--epochs 30] [--seeds 1 2 3]

Runs of one seed share their initial weights, batches and augmentation. Each integer run's exported
model is checked against its trainer's predictions.
"""

from __future__ import annotations

import argparse
import statistics
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from benchmarks.integer.trainers import EVERY_OPTION
from benchmarks.integer.twin import WARM_UP_STEPS, TwinTrainer, replaying
from popcnn import integer
from popcnn.data import Dataset, read_dataset
from popcnn.integer.recipe import Feed

OPTIONS = {
    "exact": {},
    "lagging": {"exponents": "lagging"},
    "lfsr": {"generator": "lfsr"},
    "every-option": EVERY_OPTION,
}
TWIN = "float32"
_EXPORT_BATCH = 500
_REPORT_SECONDS = 10

# A seed, its test predictions, and a remark.
Outcome = tuple[int, np.ndarray, str]


def main() -> None:
    options = _parse_options()
    data = read_dataset(options.data)
    network = integer.build(options.net, len(data.labels), data.input_shape)
    steps = options.steps or options.epochs * (len(data.train) // options.batch)
    base = integer.Recipe(steps, options.batch, shift=options.shift, flip=options.flip)
    print(f"{options.net}: {steps:,} steps of {base.batch}, shift {base.shift}, flip {base.flip}")
    for name in options.runs:
        recipes = [replace(base, seed=seed, **OPTIONS.get(name, {})) for seed in options.seeds]
        runs, accuracies = _twin_runs if name == TWIN else _integer_runs, []
        for seed, found, remark in runs(network, data, recipes, options):
            accuracies.append(np.mean(found == data.test.classes))
            print(f"{name}, seed {seed}: {accuracies[-1]:.2%} ({remark})", flush=True)
        print(f"{name}, mean: {statistics.mean(accuracies):.2%}", flush=True)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--net", default="resnet20")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--steps", type=int, help="in place of --epochs")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--shift", type=int, default=2)
    parser.add_argument("--flip", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--runs", nargs="+", choices=[*OPTIONS, TWIN], default=[*OPTIONS, TWIN])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--export-device", help="where exported models run, if not on --device")
    parser.add_argument("--tf32", action="store_true", help="lets the twin round its products")
    return parser.parse_args()


def _integer_runs(
    network: integer.Network,
    data: Dataset,
    recipes: list[integer.Recipe],
    options: argparse.Namespace,
) -> Iterator[Outcome]:
    examples = data.train.pixels, data.train.classes
    for recipe in recipes:
        start = time.perf_counter()
        trainer = integer.Trainer(network, *examples, recipe, options.device)
        trainer.train()
        seconds, found = time.perf_counter() - start, trainer.predict(data.test.pixels)
        export = _checked_export(trainer, data, found, options.export_device or options.device)
        yield recipe.seed, found, f"{seconds:.0f} s on {trainer.device}; {export}"


def _checked_export(trainer: integer.Trainer, data: Dataset, found: np.ndarray, device: str) -> str:
    parts = np.split(data.test.pixels, range(_EXPORT_BATCH, len(found), _EXPORT_BATCH))
    try:
        engine = trainer.to_model().compile(device)
        exported = np.concatenate([engine(part).argmax(axis=1).ravel() for part in parts])
    except Exception:  # the accuracy, and the later runs, are still worth having
        traceback.print_exc()
        return "the export FAILED"
    return f"its export agrees on {np.sum(exported == found):,} of {len(found):,}"


def _twin_runs(
    network: integer.Network,
    data: Dataset,
    recipes: list[integer.Recipe],
    options: argparse.Namespace,
) -> Iterator[Outcome]:
    """On a GPU the seeds run at once, since one leaves much of it idle."""
    start, on_gpu, steps = time.perf_counter(), options.device.startswith("cuda"), recipes[0].steps
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = options.tf32
    torch.backends.cudnn.benchmark = True
    # Without tensor cores, cuDNN's best kernels want their channels first.
    layout = torch.contiguous_format if on_gpu and not options.tf32 else torch.channels_last
    feeds = [Feed(data.train.pixels, data.train.classes, recipe) for recipe in recipes]
    twins = [TwinTrainer(network, feed, options.device, layout) for feed in feeds]
    calls = [replaying(twin.take_step) if on_gpu else twin.take_step for twin in twins]
    reported = time.perf_counter()
    for step in range(WARM_UP_STEPS if on_gpu else 0, steps):
        for call in calls:
            call()
        if (now := time.perf_counter()) > reported + _REPORT_SECONDS:
            print(f"  step {step:,} of {steps:,} after {now - start:.0f} s", flush=True)
            reported = now
    if on_gpu:
        torch.cuda.synchronize()
    torch.backends.cudnn.benchmark = False  # the test pass is too short to repay a search
    remark = f"{time.perf_counter() - start:.0f} s for all, TF32 {'on' if options.tf32 else 'off'}"
    for recipe, twin in zip(recipes, twins, strict=True):
        yield recipe.seed, twin.predict(data.test.pixels), remark


if __name__ == "__main__":
    main()
