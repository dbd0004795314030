"""The two kinds of training: of the float network on labels, and of a low-bit copy on its results.

Rates are shares of a typical weight, since pretrained networks differ tenfold in that.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from popcnn.backends.cpu.runtime.host import host_target
from popcnn.errors import InputError
from popcnn.nn.finetuning.augmentation import augmented, mixed
from popcnn.nn.finetuning.batches import Loader, count_images, endless
from popcnn.nn.finetuning.rounding import fit_layers
from popcnn.nn.optimizer import Optimizer
from popcnn.nn.quantizing import Bits, quantized
from popcnn.nn.rewrites import tensors_in
from popcnn.nn.step import Graphed, distillation_loss, label_loss, mixed_precision
from popcnn.training.report import Report

_TUNING_RATE = 0.004
_WARM_UP_SHARE = 0.05
_FEATURE_WEIGHT = 16.0  # of the blocks' mean relative error, beside the scores' divergence
_FITTED_PIXELS = 2**22  # of the images on which the first weights are fitted; twice that on a GPU
_LINES = 10  # the most that a stage prints


class Student(NamedTuple):
    module: nn.Module
    bits: Mapping[str, Bits]


@dataclass(frozen=True)
class Learning:
    """What every stage of a run shares."""

    loader: Loader
    device: torch.device
    report: Report
    epochs: int | None = None
    distill_epochs: int | None = None
    rate: float | None = None
    augment: bool = True
    flip: bool = False

    def tune(self, module: nn.Module) -> None:
        """Trains `module`, which is on the device, on the labels."""
        optimizer = Optimizer(module, self.rate or _TUNING_RATE * _typical_weight(module))

        def loss_of(images: Tensor, classes: Tensor) -> Tensor:
            images = augmented(images, self.flip) if self.augment else images
            with self._mixed_precision():
                scores = module(images).float()
            return label_loss(scores, classes)

        most, images = (30, 500_000) if self.device.type == "cuda" else (6, 30_000)
        module.train()
        self._run("float", self.epochs or min(self._epochs_for(images), most), loss_of, optimizer)
        module.eval()

    def distill(
        self, teacher: nn.Module, bits: Mapping[str, Bits], start: Student | None = None
    ) -> Student:
        """A copy with these widths, which has learnt the teacher's scores and its blocks' results.

        `start` is an earlier such copy, to continue from. The teacher labels whatever it is shown,
        so the images are always mirrored and mixed.
        """
        is_narrow = any(pair.weights in (1, "ternary", 2) for pair in bits.values())
        # Wide weights stay near the teacher's, so their batch norms keep its statistics.
        student = self._student(teacher, bits, start).train(is_narrow)
        size, on_gpu = _typical_weight(student), self.device.type == "cuda"
        rate = 0.016 if is_narrow else 0.001
        optimizer = Optimizer(student, rate * size, rate * size if on_gpu else 0)
        names = _blocks(teacher)

        def loss_of(images: Tensor, classes: Tensor) -> Tensor:
            images = mixed(augmented(images, flip=True))
            with self._mixed_precision():
                with torch.no_grad(), _outputs_of(teacher, names) as targets:
                    taught = teacher(images).float()
                with _outputs_of(student, names) as features:
                    scores = student(images).float()
            loss = distillation_loss(scores, taught)
            errors = [
                functional.mse_loss(x, y).float() / (y.var().float() + 1e-12)
                for x, y in zip(features, targets, strict=True)
            ]
            return loss + _FEATURE_WEIGHT * torch.stack(errors).mean()

        images = (200_000 if on_gpu else 1_000) * (8 if is_narrow else 1)
        epochs = self.distill_epochs or self._epochs_for(images)
        self._run("distillation", epochs, loss_of, optimizer)
        return Student(student.eval(), bits)

    def sample(self, count: int, repeats: bool = False) -> Tensor:
        """That many training images. If there are fewer, all of them, unless it `repeats`."""
        batches: list[Tensor] = []
        for images, _ in endless(self.loader, self.device) if repeats else self.loader:
            batches.append(images.to(self.device, torch.float32))
            if sum(map(len, batches)) >= count:
                break
        return torch.cat(batches)[:count]

    def _student(
        self, teacher: nn.Module, bits: Mapping[str, Bits], start: Student | None
    ) -> nn.Module:
        """The layers of `start` whose widths stay are kept, and the others are fitted to it."""
        source, earlier = start or (teacher, {})
        floats = copy.deepcopy(teacher).requires_grad_()
        floats.load_state_dict(source.state_dict(), strict=False)
        pixels = _FITTED_PIXELS * (2 if self.device.type == "cuda" else 1)
        count = min(pixels // self.sample(1)[0, 0].numel() + 1, 4 * count_images(self.loader))
        images = self.sample(count, repeats=True)
        student = quantized(floats, bits, images[:8])
        changed = [name for name in bits if bits[name] != earlier.get(name)]
        copies: dict[int, Any] = {}  # so that a shared quantizer stays shared
        for name in bits.keys() - changed:
            student.set_submodule(name, copy.deepcopy(source.get_submodule(name), copies))
        fit_layers(student, source, changed, mixed(augmented(images, flip=True)))
        return student

    def _run(
        self, title: str, epochs: int, loss_of: Callable[..., Tensor], optimizer: Optimizer
    ) -> None:
        """The rate rises, and then falls to 0. Only the end of a line's epochs waits for a GPU."""

        def learn(images: Tensor, classes: Tensor) -> Tensor:
            loss = loss_of(images, classes)
            torch.autograd.backward(loss)
            optimizer.step()
            return loss.detach()

        step, batches = Graphed(learn), endless(self.loader, self.device)
        epoch_steps, done = len(self.loader), 0
        steps = epochs * epoch_steps
        for epoch in sorted({math.ceil(epochs * (line + 1) / _LINES) for line in range(_LINES)}):
            total, count = torch.zeros((), device=self.device), epoch * epoch_steps - done
            with self.report.progress(f"Training ({title})") as show:
                for _ in range(count):
                    rise = min((done + 1) / (_WARM_UP_SHARE * steps), 1)
                    optimizer.set_rate(rise * (1 - done / steps))
                    total += step(*next(batches))
                    show(done := done + 1, steps)
            if not math.isfinite(loss := total.item() / count):
                raise InputError(
                    f"the loss is {loss} in epoch {epoch}. Lower the learning rate, and check that "
                    f"the images are finite"
                )
            self.report.say(f"{title} epoch {epoch}/{epochs}: loss {loss:.4f}")
            self.report.record({"stage": title, "epoch": epoch, "loss": loss})

    def _epochs_for(self, images: int) -> int:
        return max(round(images / count_images(self.loader)), 2)

    def _mixed_precision(self) -> torch.autocast:
        if self.device.type == "cpu" and "avx512bf16" in host_target().features:
            return torch.autocast("cpu", torch.bfloat16)
        return mixed_precision(self.device)


def _typical_weight(module: nn.Module) -> float:
    """The median of the layers' root mean squares."""
    filters = [p.detach() for p in module.parameters() if p.dim() > 1 and p.any()]
    return float(torch.stack([x.square().mean().sqrt() for x in filters]).median())


def _blocks(module: nn.Module) -> list[str]:
    """The innermost items of lists that are made of several layers, or else the layers."""

    def weighted(block: nn.Module) -> list[str]:
        return [n for n, x in block.named_modules() if isinstance(x, nn.Conv2d | nn.Linear)]

    names = [
        f"{path}.{name}".lstrip(".")
        for path, parent in module.named_modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList)
        for name, item in parent.named_children()
        if len(weighted(item)) > 1
    ]
    innermost = [name for name in names if not any(x.startswith(f"{name}.") for x in names)]
    return innermost or weighted(module)


@contextlib.contextmanager
def _outputs_of(module: nn.Module, names: list[str]) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []

    def note(layer: nn.Module, inputs: object, result: object) -> None:
        outputs.extend(x for x in tensors_in(result) if x.is_floating_point())

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(module.get_submodule(name).register_forward_hook(note))
        yield outputs
