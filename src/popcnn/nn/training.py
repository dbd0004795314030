"""Binary training in PyTorch, as `popcnn train` runs it: Adam on the latent float weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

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
from popcnn.nn.layers import clip_weights
from popcnn.runtime.model import Model
from popcnn.training.checkpoint import Checkpoint, Epoch
from popcnn.training.loop import Method, Options
from popcnn.training.workers import Worker, device_of, this_worker, working

_WARM_UP_SHARE = 0.05  # of the steps
_LABEL_SMOOTHING = 0.1
_FIRST_WITH_BFLOAT16 = (8, 0)  # a compute capability


def binary_method(options: Options, learning_rate: float) -> Method:
    """Trains a network of the zoo."""
    largest_size = zoo.default_input_shape(options.net)[1:]
    worker = this_worker()
    device = device_of(worker, options.device)
    require_exporter()
    if options.threads:
        torch.set_num_threads(options.threads)

    def make_trainer(data: Dataset) -> BinaryTrainer:
        shift = options.shift_for(data)
        recipe = Recipe(
            options.net, options.batch, learning_rate, shift, options.flip, options.seed
        )
        torch.manual_seed(recipe.seed)
        network = zoo.build(recipe.net, len(data.labels), data.input_shape)
        return BinaryTrainer(network, data, recipe, worker, device, options.epochs, options.steps)

    return Method(largest_size, working(worker, device), make_trainer, _is_trained_on)


def _is_trained_on(checkpoint: Checkpoint, data: Dataset) -> bool:
    return checkpoint.settings.get("list_of_classes") == list(data.labels)


@dataclass(frozen=True)
class Recipe:
    """The settings that decide what a run learns. Each is named for its flag."""

    net: str
    batch: int  # over all workers
    learning_rate: float
    shift: int  # the most pixels that a training image moves by
    flip: bool
    seed: int

    def rate_at(self, step: int, steps: int) -> float:
        """A linear rise, then half a cosine down to 0."""
        rise = min((step + 1) / max(_WARM_UP_SHARE * steps, 1), 1)
        return self.learning_rate * rise * (1 + math.cos(math.pi * step / steps)) / 2


class BinaryTrainer:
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
    ) -> None:
        self._data, self._recipe, self._worker, self._device = data, recipe, worker, device
        self._batches = Batches(data, recipe, worker, device)
        if self._batches.size < 2 * worker.count:
            raise InputError(
                f"a batch of {self._batches.size} is too small: batch norm needs 2 images for "
                f"each of the {worker.count} worker(s). Use a larger --batch, or more images"
            )
        self.device = str(device)
        self.epoch_steps = len(data.train) // self._batches.size
        self.step, self.steps = 0, steps or epochs * self.epoch_steps
        self.history: list[Epoch] = []
        self.epoch_loss = math.nan
        self._network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._distributed = (
            nn.parallel.DistributedDataParallel(network) if worker.count > 1 else network
        )
        self._learnt = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.Adam(self._learnt.values(), fused=True)
        for parameter in self._learnt.values():  # now, so that a checkpoint can be copied in
            self._optimizer.state[parameter].update(
                step=parameter.new_zeros(()),
                exp_avg=torch.zeros_like(parameter),
                exp_avg_sq=torch.zeros_like(parameter),
            )
        self._settings = asdict(recipe) | {
            "input_shape": data.input_shape,
            "list_of_classes": data.labels,
            "data_checksum": data.checksum(),
        }

    def train_epoch(self, progress: Progress) -> None:
        """The loss is summed on the device, so that no step waits for a GPU."""
        epoch, first = divmod(self.step, self.epoch_steps)
        count = min(self.epoch_steps - first, self.steps - self.step)
        total = torch.zeros((), device=self._device)
        self._distributed.train()
        for done, batch in enumerate(self._batches.training(epoch, first, first + count), 1):
            total += self._take_step(*batch)
            progress(done, count)
        if self._worker.count > 1:
            distributed.all_reduce(total)
        if not math.isfinite(loss := total.item() / count / self._worker.count):
            raise InputError(f"the loss is {loss} in epoch {epoch + 1}. Lower --learning-rate")
        self.epoch_loss = loss

    def test_answers(self, exact: bool = False) -> Array:
        self._network.eval()
        float32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with torch.no_grad(), float32 if exact else self._mixed_precision():
            answers = [self._network(inputs).argmax(dim=1) for inputs in self._batches.test()]
        return torch.cat(answers).cpu().numpy()

    def checkpoint(self) -> Checkpoint:
        arrays = {key: t.cpu().contiguous().numpy() for key, t in self._state().items()}
        return Checkpoint(self._settings, self.step, self.steps, arrays)

    def restore(self, checkpoint: Checkpoint, path: Path) -> None:
        checkpoint.require_run("binary", self._settings, path)
        state = self._state()
        shapes = {key: array.shape for key, array in checkpoint.arrays.items()}
        if shapes != {key: tuple(tensor.shape) for key, tensor in state.items()}:
            raise ModelError(f"{path} is from another network, with other layers. Start a new run")
        if checkpoint.step > self.steps:
            raise ModelError(
                f"{path} is at step {checkpoint.step:,}, past this run's {self.steps:,}. "
                f"Ask for more --epochs or --steps"
            )
        for key, tensor in state.items():
            tensor.copy_(torch.from_numpy(checkpoint.arrays[key]))
        self.step = checkpoint.step

    def finish(self) -> Model:
        network = self._network.to("cpu", memory_format=torch.contiguous_format)
        model = from_torch(network, torch.zeros(1, *self._data.input_shape))
        mean, scale = self._data.normalization()
        model = model.with_preprocessing(mean=mean, scale=scale, resize=RESIZE)
        return model.with_labels(self._data.labels)

    def _take_step(self, inputs: Tensor, classes: Tensor) -> Tensor:
        self._optimizer.param_groups[0]["lr"] = self._recipe.rate_at(self.step, self.steps)
        self._optimizer.zero_grad()
        with self._mixed_precision():
            scores = self._distributed(inputs)
        loss = nn.functional.cross_entropy(
            scores.float(), classes, label_smoothing=_LABEL_SMOOTHING
        )
        torch.autograd.backward(loss)
        self._optimizer.step()
        clip_weights(self._network)
        self.step += 1
        return loss.detach()

    def _mixed_precision(self) -> torch.autocast:
        device = self._device
        on_gpu = device.type == "cuda"
        is_fast = on_gpu and torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16
        return torch.autocast(device.type, torch.bfloat16 if is_fast else None, enabled=is_fast)

    def _state(self) -> dict[str, Tensor]:
        """The live tensors of the network and the optimiser."""
        state = {f"network.{key}": tensor for key, tensor in self._network.state_dict().items()}
        for name, parameter in self._learnt.items():
            moments = self._optimizer.state[parameter]
            state |= {f"adam.{name}.{key}": tensor for key, tensor in moments.items()}
        return state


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
        self.size = min(recipe.batch, len(data.train))

    def training(self, epoch: int, first: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This worker's share of an epoch's batches. Only the seed and the epoch decide them."""
        count, shift = len(self._train), self._recipe.shift
        random = np.random.default_rng([self._recipe.seed, epoch])
        columns = [
            random.permutation(count),
            *random.integers(-shift, shift + 1, (2, count)),
            random.integers(0, 1 + self._recipe.flip, count),
        ]
        draws = torch.as_tensor(np.stack(columns, axis=1), device=self._store)
        for start in range(first * self.size, stop * self.size, self.size):
            share = draws[start + self._worker.rank : start + self.size : self._worker.count]
            chosen, down, across, flipped = torch.unbind(share[:, :, None], dim=1)
            classes = self._classes[chosen[:, 0]].to(self._device)
            yield self._inputs(self._augmented(chosen, down, across, flipped)), classes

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
