"""Training from scratch in PyTorch, as `popcnn train` runs it."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from popcnn.data import Dataset
from popcnn.data.dataset import RESIZE
from popcnn.errors import InputError, ModelError
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.nn import zoo
from popcnn.nn.exporting import from_torch, require_exporter
from popcnn.nn.optimizer import Optimizer
from popcnn.nn.quantizing import Bits
from popcnn.nn.step import Step, cutmix, draw_boxes, mixed_precision
from popcnn.runtime.model import Model
from popcnn.training.checkpoint import Checkpoint, Epoch, checksum
from popcnn.training.loop import Method, Options, checkpoint_path
from popcnn.training.workers import Worker, device_of, this_worker, working

USUAL_NETS = {"cpu": "resnet11-w32", "cuda": "resnet11-w64"}
USUAL_BITS = "1,3"
PIXELS_TO_COMPILE_FOR = 4e9  # over a whole run, which is about 80 epochs of CIFAR-10
_WARM_UP_SHARE = 0.05  # of the steps
_MUON_SHARE = 0.4  # of the learning rate
_DECAY_SHARE = 0.2  # of the learning rate: what a filter loses each step
_SETTLING_PIXELS = 2**22  # 4,096 images of CIFAR-10
_NETWORK = "network."  # before the names of its arrays in a checkpoint
# Of a checkpoint from a release that had no such settings.
_EARLIER_SETTINGS = {"optimizer": "adam", "cutmix": False}


def usual_network(out: Path, resume: bool, device: str, bits: str | None) -> tuple[str, str | None]:
    """The network and the bits of a run that names no network. A resumed run keeps its own."""
    if resume and (checkpoint := Checkpoint.read(checkpoint_path(out))).kind == "binary":
        return str(checkpoint.settings.get("net")), bits or checkpoint.settings.get("bits")
    return USUAL_NETS[device_of(this_worker(), device).type], bits or USUAL_BITS


def scratch_method(
    options: Options, learning_rate: float, bits: str | None, mixes: bool, teacher: Path | None
) -> Method:
    """Trains a network of the zoo. `teacher` is the checkpoint of a run on the same data."""
    largest_size = zoo.default_input_shape(options.net)[1:]
    bits = None if bits is None else str(Bits.of(bits))
    worker = this_worker()
    device = device_of(worker, options.device)
    require_exporter()
    if options.threads:
        torch.set_num_threads(options.threads)

    def make_trainer(data: Dataset) -> TorchTrainer:
        recipe = Recipe(
            *(options.net, options.batch, learning_rate, options.shift_for(data), options.flip),
            *(options.seed, bits, mixes),
        )
        if options.resume:
            saved = _settings_of(Checkpoint.read(checkpoint_path(options.out)))
            recipe = replace(recipe, optimizer=saved["optimizer"])
        taught_by = None if teacher is None else trained_network(teacher, data)
        torch.manual_seed(recipe.seed)
        network = zoo.build(recipe.net, len(data.labels), data.input_shape, bits)
        return TorchTrainer(
            network, data, recipe, worker, device, options.epochs, options.steps, taught_by
        )

    return Method(largest_size, working(worker, device), make_trainer, _is_trained_on)


def trained_network(path: Path, data: Dataset) -> nn.Module:
    """In eval mode, from the checkpoint of a run on `data`, whose normalised pixels it takes."""
    if not path.is_file():
        raise ModelError(f"there is no checkpoint {path}. Name one that popcnn train wrote")
    checkpoint = Checkpoint.read(path)
    settings = checkpoint.settings
    if checkpoint.kind != "binary":
        raise ModelError(f"{path} is from integer training. Train its network without --integer")
    if not _is_trained_on(checkpoint, data) or settings.get("data_checksum") != data.checksum():
        raise ModelError(f"{path} is from a run on other data. Train its network on this data")
    name, bits = str(settings.get("net")), settings.get("bits")
    network = zoo.build(name, len(data.labels), data.input_shape, bits)
    arrays = {key: x for key, x in checkpoint.arrays.items() if key.startswith(_NETWORK)}
    _copy_in(arrays, _state_of(network), path)
    return network.eval()


def trained_model(network: nn.Module, data: Dataset) -> Model:
    """With the preprocessing and the labels of `data`. It moves `network` to the CPU."""
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    model = from_torch(network, torch.zeros(1, *data.input_shape))
    mean, scale = data.normalization()
    return model.with_preprocessing(mean=mean, scale=scale, resize=RESIZE).with_labels(data.labels)


def _is_trained_on(checkpoint: Checkpoint, data: Dataset) -> bool:
    return checkpoint.settings.get("list_of_classes") == list(data.labels)


def _settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return {**_EARLIER_SETTINGS, **checkpoint.settings}


def _state_of(network: nn.Module) -> dict[str, Tensor]:
    return network.state_dict(prefix=_NETWORK)


def _arrays_of(state: Mapping[str, Tensor]) -> dict[str, Array]:
    return {key: tensor.cpu().contiguous().numpy() for key, tensor in state.items()}


def _copy_in(arrays: Mapping[str, Array], state: Mapping[str, Tensor], path: Path) -> None:
    shapes = {key: array.shape for key, array in arrays.items()}
    if shapes != {key: tuple(tensor.shape) for key, tensor in state.items()}:
        raise ModelError(f"{path} is from another network, with other layers. Start a new run")
    for key, tensor in state.items():
        tensor.copy_(torch.from_numpy(arrays[key]))


@dataclass(frozen=True)
class Recipe:
    """The settings that decide what a run learns. All but the last are named for their flags."""

    net: str
    batch: int  # over all workers
    learning_rate: float
    shift: int  # the most pixels that a training image moves by
    flip: bool
    seed: int
    bits: str | None = None
    cutmix: bool = False
    optimizer: str = "muon"  # or adam, where a run began in a release that had only that

    def optimizer_of(self, network: nn.Module) -> Optimizer:
        rate = self.learning_rate
        if self.optimizer == "adam":
            return Optimizer(network, rate)
        return Optimizer(network, rate, _MUON_SHARE * rate, _DECAY_SHARE * rate)

    def share_at(self, step: int, steps: int) -> float:
        """Of the peak rate: a linear rise, then a line, or Adam's half cosine, down to 0."""
        rise, done = min((step + 1) / max(_WARM_UP_SHARE * steps, 1), 1), step / steps
        return rise * ((1 + math.cos(math.pi * done)) / 2 if self.optimizer == "adam" else 1 - done)


class TorchTrainer:
    """The loop's `Trainer`. It trains `network` in place, for `steps`, or else for `epochs`."""

    name = "PyTorch"
    saves_within_epochs = False  # a step changes the weights in place

    def __init__(
        self,
        network: nn.Module,
        data: Dataset,
        recipe: Recipe,
        worker: Worker,
        device: torch.device,
        epochs: int,
        steps: int | None = None,
        teacher: nn.Module | None = None,
    ) -> None:
        self._data, self._recipe, self._worker, self._device = data, recipe, worker, device
        self._batches = Batches(data, recipe, worker, device)
        if self._batches.size < 2 * worker.count:
            raise InputError(
                f"a batch of {self._batches.size} is too small: batch norm needs 2 images for "
                f"each of the {worker.count} worker(s). Use a larger --batch, or more images"
            )
        self._batch_pixels = self._batches.size * math.prod(data.input_shape[1:])
        self.device = str(device)
        self.epoch_steps = len(data.train) // self._batches.size
        self.step, self.steps = 0, steps or epochs * self.epoch_steps
        self.history: list[Epoch] = []
        self.epoch_loss = math.nan
        self._settings = asdict(recipe) | {
            "input_shape": data.input_shape,
            "list_of_classes": data.labels,
            "data_checksum": data.checksum(),
            "teacher_checksum": None
            if teacher is None
            else checksum(_arrays_of(_state_of(teacher))),
        }
        for module in filter(None, (network, teacher)):
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Batch norms start from real statistics, which a short run would never quite reach.
        torch.optim.swa_utils.update_bn(self._batches.training(0, 0, 1), network)
        self._network, self._optimizer = network, recipe.optimizer_of(network)
        is_alone = worker.count == 1
        shared = network if is_alone else nn.parallel.DistributedDataParallel(network)
        compiles = is_alone and self._repays_compiling()
        self._step = Step(shared, self._optimizer, teacher, compiles=compiles, captures=is_alone)

    def train_epoch(self, progress: Progress) -> None:
        """The loss is summed on the device, so that no step waits for a GPU."""
        epoch, first = divmod(self.step, self.epoch_steps)
        count = min(self.epoch_steps - first, self.steps - self.step)
        total = torch.zeros((), device=self._device)
        self._network.train()
        for done, batch in enumerate(self._batches.training(epoch, first, first + count), 1):
            total += self._step(*batch, self._recipe.share_at(self.step, self.steps))
            self.step += 1
            progress(done, count)
        if self._worker.count > 1:
            distributed.all_reduce(total)
        if not math.isfinite(loss := total.item() / count / self._worker.count):
            raise InputError(f"the loss is {loss} in epoch {epoch + 1}. Lower --learning-rate")
        self.epoch_loss = loss
        if self.step == self.steps:
            self._settle_norms()

    def test_answers(self, exact: bool = False) -> Array:
        self._network.eval()
        float32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with torch.no_grad(), float32 if exact else mixed_precision(self._device):
            answers = [self._network(inputs).argmax(dim=1) for inputs in self._batches.test()]
        return torch.cat(answers).cpu().numpy()

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._settings, self.step, self.steps, _arrays_of(self._state()))

    def restore(self, checkpoint: Checkpoint, path: Path) -> None:
        checkpoint = replace(checkpoint, settings=_settings_of(checkpoint))
        checkpoint.require_run("binary", self._settings, path)
        if checkpoint.step > self.steps:
            raise ModelError(
                f"{path} is at step {checkpoint.step:,}, past this run's {self.steps:,}. "
                f"Ask for more --epochs or --steps"
            )
        _copy_in(checkpoint.arrays, self._state(), path)
        self.step = checkpoint.step

    def finish(self) -> Model:
        return trained_model(self._network, self._data)

    def _settle_norms(self) -> None:
        """Gives the batch norms of a network with thermometer codes one large batch's statistics.

        Its thresholds end up right beside a ReLU's zeros, so a batch puts all of a channel's zeros
        on one side or the other. Means over batches would suit neither in the layers after it.
        """
        if any(isinstance(layer, zoo.ThermometerCode) for layer in self._network.modules()):
            count = min(max(_SETTLING_PIXELS // self._batch_pixels, 1), self.epoch_steps)
            inputs = torch.cat([x for x, _ in self._batches.training(0, 0, count)])
            torch.optim.swa_utils.update_bn([inputs], self._network)

    def _repays_compiling(self) -> bool:
        can_compile = self._device.type == "cuda" and bool(importlib.util.find_spec("triton"))
        return can_compile and self.steps * self._batch_pixels >= PIXELS_TO_COMPILE_FOR

    def _state(self) -> dict[str, Tensor]:
        """The live tensors of the network and the optimiser."""
        return _state_of(self._network) | self._optimizer.state()


class Batches:
    """Batches, which are drawn and augmented on the device that stores the images.

    A GPU stores them if they leave half of its free memory. Inputs are normalised floats,
    (N, C, H, W), with their channels last in memory.
    """

    def __init__(self, data: Dataset, recipe: Recipe, worker: Worker, device: torch.device) -> None:
        self._recipe, self._worker, self._device = recipe, worker, device
        self._mean, self._scale = data.normalization()
        size = data.train.pixels.nbytes + data.test.pixels.nbytes
        fills_gpu = device.type == "cuda" and size > torch.cuda.mem_get_info(device)[0] / 2
        self._store = torch.device("cpu") if fills_gpu else device
        self._train, self._classes, self._test = (
            torch.as_tensor(array, device=self._store)
            for array in (data.train.pixels, data.train.classes, data.test.pixels)
        )
        self._rows, self._columns = (
            torch.arange(length, device=self._store) for length in data.input_shape[1:]
        )
        self._class_count = len(data.labels)
        self.size = min(recipe.batch, len(data.train))

    def training(self, epoch: int, first: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This worker's share of an epoch's batches. Only the seed and the epoch decide them.

        Each has inputs and their classes or, with CutMix, their shares of each class.
        """
        count, shift = len(self._train), self._recipe.shift
        random = np.random.default_rng([self._recipe.seed, epoch])
        columns = [
            random.permutation(count),
            *random.integers(-shift, shift + 1, (2, count)),
            random.integers(0, 1 + self._recipe.flip, count),
        ]
        draws = torch.as_tensor(np.stack(columns, axis=1), device=self._store)
        extent = len(self._rows), len(self._columns)
        boxes = torch.as_tensor(draw_boxes(random, count, *extent), device=self._device)
        for start in range(first * self.size, stop * self.size, self.size):
            share = slice(start + self._worker.rank, start + self.size, self._worker.count)
            chosen, down, across, flipped = torch.unbind(draws[share, :, None], dim=1)
            classes = self._classes[chosen[:, 0]].to(self._device)
            batch = self._inputs(self._augmented(chosen, down, across, flipped)), classes
            yield cutmix(*batch, boxes[share], self._class_count) if self._recipe.cutmix else batch

    def test(self) -> Iterator[Tensor]:
        size = max(self.size // self._worker.count, 1)
        return map(self._inputs, torch.split(self._test, size))

    def _augmented(self, chosen: Tensor, down: Tensor, across: Tensor, flipped: Tensor) -> Tensor:
        """One gather shifts and mirrors each image. Its edge fills the gap."""
        bottom, right = len(self._rows) - 1, len(self._columns) - 1
        rows = (self._rows + down).clamp_(0, bottom)
        columns = (self._columns + across).clamp_(0, right).sub_(flipped, alpha=right).abs_()
        return self._train[chosen[:, :, None], rows[:, :, None], columns[:, None, :]]

    def _inputs(self, pixels: Tensor) -> Tensor:
        floats = pixels.to(self._device).float()
        return floats.sub_(self._mean).mul_(self._scale).permute(0, 3, 1, 2)
