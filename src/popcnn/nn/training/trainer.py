"""The training loop: Adam on the latent weights, an epoch at a time."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path

import torch
from torch import Tensor, distributed, nn

from popcnn.checkpoint import Checkpoint
from popcnn.data import Dataset
from popcnn.data.dataset import RESIZE
from popcnn.errors import InputError, ModelError
from popcnn.formats import Progress
from popcnn.graph.tensor import Array
from popcnn.nn.exporting import from_torch
from popcnn.nn.layers import clip_weights
from popcnn.nn.training.batches import Batches
from popcnn.nn.training.recipe import Recipe
from popcnn.nn.training.workers import Worker
from popcnn.runtime.model import Model

_LABEL_SMOOTHING = 0.1
_FIRST_WITH_BFLOAT16 = (8, 0)


class Trainer:
    """Trains `network` in place, for `epochs`, or for `steps` if they are given."""

    def __init__(
        self,
        network: nn.Module,
        data: Dataset,
        recipe: Recipe,
        worker: Worker,
        epochs: int,
        steps: int | None = None,
    ) -> None:
        self._data, self._recipe, self._worker = data, recipe, worker
        self._batches = Batches(data, recipe, worker)
        if self._batches.size < 2 * worker.count:
            raise InputError(
                f"a batch of {self._batches.size} is too small: batch norm needs 2 images for "
                f"each of the {worker.count} worker(s). Use a larger --batch, or more images"
            )
        self.step, self.steps = 0, steps or epochs * self._batches.per_epoch
        self._network = network.to(worker.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._shared = nn.parallel.DistributedDataParallel(network) if worker.count > 1 else network
        self._learnt = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.Adam(self._learnt.values(), fused=True)
        for parameter in self._learnt.values():  # now, so that a checkpoint can be copied in
            self._optimizer.state[parameter].update(
                step=parameter.new_zeros(()),
                exp_avg=torch.zeros_like(parameter),
                exp_avg_sq=torch.zeros_like(parameter),
            )
        self._settings = dataclasses.asdict(recipe) | {
            "input_shape": data.input_shape,
            "list_of_classes": data.labels,
            "data_checksum": data.checksum(),
        }

    @property
    def epoch_steps(self) -> int:
        return self._batches.per_epoch

    def train_epoch(self, progress: Progress) -> float:
        """To the end of the epoch or of the run, without waiting for a GPU. Gives the mean loss."""
        epoch, first = divmod(self.step, self._batches.per_epoch)
        count = min(self._batches.per_epoch - first, self.steps - self.step)
        total = torch.zeros((), device=self._worker.device)
        self._shared.train()
        for done, batch in enumerate(self._batches.training(epoch, first, first + count), 1):
            total += self._take_step(*batch)
            progress(done, count)
        if self._worker.count > 1:
            distributed.all_reduce(total)
        if not math.isfinite(loss := total.item() / count / self._worker.count):
            raise InputError(f"the loss is {loss} in epoch {epoch + 1}. Lower --learning-rate")
        return loss

    def test_answers(self, exact: bool = False) -> Array:
        """PyTorch's class for each test image; if `exact`, in float32 throughout."""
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
        """The network with its preprocessing and labels. Training cannot go on after this."""
        network = self._network.to("cpu", memory_format=torch.contiguous_format)
        model = from_torch(network, torch.zeros(1, *self._data.input_shape))
        mean, scale = self._data.normalization()
        model = model.with_preprocessing(mean=mean, scale=scale, resize=RESIZE)
        return model.with_labels(self._data.labels)

    def _take_step(self, inputs: Tensor, classes: Tensor) -> Tensor:
        self._optimizer.param_groups[0]["lr"] = self._recipe.rate_at(self.step, self.steps)
        self._optimizer.zero_grad()
        with self._mixed_precision():
            scores = self._shared(inputs)
        loss = nn.functional.cross_entropy(
            scores.float(), classes, label_smoothing=_LABEL_SMOOTHING
        )
        torch.autograd.backward(loss)
        self._optimizer.step()
        clip_weights(self._network)
        self.step += 1
        return loss.detach()

    def _mixed_precision(self) -> torch.autocast:
        device = self._worker.device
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
