"""`popcnn train --net timm:NAME`: from a data set on disk to a model file."""

from __future__ import annotations

import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from popcnn.data.dataset import RESIZE, DataSummary, open_splits
from popcnn.data.examples import Examples
from popcnn.data.image_folders import common_shape
from popcnn.errors import InputError, ModelError, naming
from popcnn.graph.images import Fitting
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.nn.exporting import require_exporter
from popcnn.nn.finetuning import require_goal, seeded_on
from popcnn.nn.finetuning.batches import Pixels, Shuffled
from popcnn.nn.finetuning.learning import Learning
from popcnn.nn.finetuning.results import FineTuned
from popcnn.nn.finetuning.stages import Deployment, describe
from popcnn.nn.timm_models import Pretrained, mean_and_scale
from popcnn.runtime.model import Model
from popcnn.training.checkpoint import START_AGAIN, Checkpoint
from popcnn.training.loop import Options, checkpoint_path, make_folders
from popcnn.training.report import Report
from popcnn.training.workers import this_worker
from popcnn.vision.arguments import read_labels

_MOST_ENLARGED = 3  # times, for images that are smaller than the network's own input
_SIZED_FILES = 200  # whose headers tell the images' size


@dataclass(frozen=True)
class Tuning:
    """What fine-tuning adds to `Options`, and those for which it has defaults of its own."""

    bits: str | None
    max_drop: float | None
    epochs: int | None
    distill_epochs: int | None
    batch: int | None
    learning_rate: float | None


def finetune_files(options: Options, tuning: Tuning, device: torch.device, report: Report) -> None:
    bits = require_goal(tuning.bits, tuning.max_drop)
    if this_worker().count > 1:
        raise InputError("fine-tuning runs in one process. Start it without torchrun")
    require_exporter()
    make_folders(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    with naming(options.net):
        pretrained = Pretrained(options.net.partition(":")[2])
    splits, labels, unused = _open(options, report)
    if tuning.max_drop is not None:
        splits["train"], splits["validation"] = splits["train"].hold_out()
    with naming(options.net):
        shape = pretrained.input_shape(options.input_shape or _shape(pretrained, splits["train"]))
        module = pretrained.module(shape, len(labels))

    mean, scale = mean_and_scale(pretrained.settings)
    fitting = Fitting(Preprocessing.from_arguments(mean, scale, RESIZE), TensorType(FLOAT32, shape))
    batch = tuning.batch or _batch(len(splits["train"]), device)

    def finish(model: Model) -> Model:
        return model.with_preprocessing(mean=mean, scale=scale, resize=RESIZE).with_labels(labels)

    with seeded_on(device, options.seed):
        pixels = {
            name: Pixels(split, fitting, batch, device, report, options.threads)
            for name, split in splits.items()
        }
        counts = {
            name: (splits[name].origin, np.bincount(x.classes, minlength=len(labels)))
            for name, x in pixels.items()
        }
        summary = DataSummary(labels, counts, unused)
        size = "x".join(map(str, shape))
        report.say(f"{options.net} on {device}: images of {size}, in {len(labels):,} classes")
        for line in summary.lines():
            report.say(line)
        if tuning.max_drop and (count := len(splits["validation"])) < 100 / tuning.max_drop:
            report.warn(
                f"each of the {count:,} validation images is {100 / count:.3g} points, more than "
                f"the budget. The result may lose more than the budget on other images"
            )
        learning = Learning(
            Shuffled(pixels["train"]),
            device,
            report,
            tuning.epochs,
            tuning.distill_epochs,
            tuning.learning_rate,
            flip=options.flip,
        )
        run = {
            "net": pretrained.name,
            "input_shape": shape,
            "list_of_classes": labels,
            "count_of_training_images": len(splits["train"]),
            "data_checksum": _checksum(splits["train"]),
        }
        module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        _tune_or_resume(module, learning, run, checkpoint_path(options.out), options.resume)
        deployment = Deployment(
            module, learning, pixels.get("validation"), pixels["test"], options.threads, finish
        )
        drop = tuning.max_drop
        result = deployment.at(bits) if drop is None else deployment.within(drop)
    result.model.save(options.out)
    _report_result(result, options.out, summary, report)
    if tuning.max_drop is not None:
        _report_excess(result, tuning.max_drop, report)


def _open(
    options: Options, report: Report
) -> tuple[dict[str, Examples], tuple[str, ...], list[str]]:
    """The splits, the classes' names, and the folders that are not used."""
    given = None if options.labels is None else read_labels(options.labels)
    train, test, names, origins = open_splits(
        options.data, given, lambda reason: report.warn(f"left out: {reason}")
    )
    splits, labels = {"train": train, "test": test}, tuple(given or names)
    if labels != names:
        numbers = np.array([labels.index(name) for name in names])
        splits = {name: replace(x, classes=numbers[x.classes]) for name, x in splits.items()}
    return splits, labels, list(origins.unused)


def _shape(pretrained: Pretrained, train: Examples) -> tuple[int, ...]:
    """The network's own, unless the images are far smaller."""
    channels, *largest = pretrained.input_shape(None)
    if isinstance(images := train.images, np.ndarray):
        own = images.shape[1:3]
    else:
        own = common_shape(images[:: len(images) // _SIZED_FILES + 1], tuple(largest))[1:]
    if pretrained.settings.fixed_input_size:
        return channels, *largest
    # Most networks halve their maps five times.
    sides = (32 * -(-_MOST_ENLARGED * side // 32) for side in own)
    return channels, *map(min, sides, largest)


def _batch(images: int, device: torch.device) -> int:
    """A small data set needs small batches, to take enough steps."""
    return int(np.clip(images // 32, 16, 128 if device.type == "cuda" else 32))


def _checksum(train: Examples) -> int:
    """Files count by their names, since there may be too many to read."""
    if isinstance(images := train.images, np.ndarray):
        checksum = zlib.crc32(np.ascontiguousarray(images).data)
    else:
        checksum = zlib.crc32(ascii([path.name for path in images]).encode())
    return zlib.crc32(train.classes.tobytes(), checksum)


def _tune_or_resume(
    module: nn.Module, learning: Learning, run: dict[str, object], path: Path, resume: bool
) -> None:
    """The checkpoint holds the tuned float network, from which any bits can follow."""
    if not resume:
        learning.tune(module)
        arrays = {key: x.cpu().contiguous().numpy() for key, x in module.state_dict().items()}
        Checkpoint(run, 1, 1, arrays).write(path)
        return
    checkpoint = Checkpoint.read(path)
    checkpoint.require_run(Checkpoint.kind, run, path)
    try:
        module.eval().load_state_dict(
            {key: torch.tensor(x) for key, x in checkpoint.arrays.items()}
        )
    except RuntimeError:
        raise ModelError(f"{path} has other layers than this network. {START_AGAIN}") from None
    learning.report.say(f"resuming from the tuned float network in {path}")


def _report_result(result: FineTuned, path: Path, summary: DataSummary, report: Report) -> None:
    widths = f"{describe(result.bits)}, and the rest int8" if result.bits else "int8"
    *_, written = result.measurements.values()
    for line in (f"wrote {path}: {widths}", *str(result).splitlines()):
        report.say(line)
    report.record(
        {
            "path": str(path),
            "bytes": written.bytes,
            "accuracy": written.accuracy,
            "bits": result.bits,
            "models": {name: asdict(x) for name, x in result.measurements.items()},
            "data": summary.record(),
        }
    )


def _report_excess(result: FineTuned, max_drop: float, report: Report) -> None:
    full, *_, written = (x.accuracy or 0 for x in result.measurements.values())
    if (drop := round(100 * (full - written), 2)) > max_drop:
        report.warn(
            f"it loses {drop} points on the test set, which is more than the budget. The widths "
            f"were chosen on the validation set. Lower --max-drop, or raise --distill-epochs"
        )
