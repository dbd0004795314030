"""Fine-tuning: from a pretrained float network and labelled images to a model to deploy.

`learning` tunes the network, and then lets it teach a low-bit copy. `budget` chooses each layer's
widths, `stages` puts those steps in order, and `results` measures the files. `command` is the same
run for `popcnn train`, on a data set's files.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator, Sized

import torch
from torch import Tensor, nn

from popcnn.errors import InputError, ModelError
from popcnn.nn.exporting import explaining, require_exporter
from popcnn.nn.finetuning.batches import Loader
from popcnn.nn.finetuning.learning import Learning
from popcnn.nn.finetuning.results import FineTuned
from popcnn.nn.finetuning.stages import Deployment
from popcnn.nn.quantizing import Bits, BitsLike
from popcnn.training.report import Report
from popcnn.training.workers import Worker, device_of, working

__all__ = ["FineTuned", "finetune"]


def finetune(
    module: nn.Module,
    loader: Loader,
    *,
    bits: BitsLike | None = None,
    max_drop: float | None = None,
    validation: Loader | None = None,
    test: Loader | None = None,
    epochs: int | None = None,
    distill_epochs: int | None = None,
    learning_rate: float | None = None,
    augment: bool = True,
    flip: bool = False,
    device: str = "auto",
    seed: int = 0,
    verbose: bool = False,
) -> FineTuned:
    """Tunes a copy of a float classifier, and makes an int8 or a low-bit model of it.

    Each loader gives batches of normalised images, (N, C, H, W), and their class numbers. `bits` is
    8 (the default) or a pair such as `(1, 4)`. Or `max_drop` chooses each layer's widths, for the
    fastest model within that many points of the float one on `validation`. `test` only reports.
    `epochs=0` keeps the weights of a module that is already trained.
    """
    widths = require_goal(bits, max_drop)
    if max_drop is not None and (validation is None or validation is test or validation is loader):
        raise InputError("max_drop needs validation=, with images that no other loader has")
    if min(epochs or 0, (1 if distill_epochs is None else distill_epochs) - 1) < 0:
        raise InputError("epochs is 0 or more, and distill_epochs is 1 or more")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise InputError(f"the learning rate must be above 0, not {learning_rate}")
    if not isinstance(module, nn.Module):
        raise ModelError(f"finetune takes a torch.nn.Module, not {type(module).__name__}")
    require_exporter()
    place = device_of(Worker(), device)
    with seeded_on(place, seed):
        teacher = copy.deepcopy(module).to(place, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        for name, given in {"loader": loader, "validation": validation, "test": test}.items():
            if given is not None:
                _require_batches(name, given, teacher, place)
        report = Report(say=print) if verbose else Report()
        learning = Learning(
            loader, place, report, epochs, distill_epochs, learning_rate, augment, flip
        )
        if epochs != 0:
            learning.tune(teacher)
        deployment = Deployment(teacher, learning, validation, test)
        return deployment.at(widths) if max_drop is None else deployment.within(max_drop)


def require_goal(bits: BitsLike | None, max_drop: float | None) -> Bits:
    if max_drop is not None and bits is not None:
        raise InputError("a budget chooses the bits, so give the bits or the most drop, not both")
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise InputError(f"the most drop is 0 to 100 points of accuracy, not {max_drop}")
    return Bits.of(8 if bits is None else bits)


@contextlib.contextmanager
def seeded_on(device: torch.device, seed: int) -> Iterator[None]:
    """The caller's random state and current GPU are put back."""
    on_gpu = device.type == "cuda"
    with (
        torch.cuda.device(device) if on_gpu else contextlib.nullcontext(),
        working(Worker(), device),
        torch.random.fork_rng([device] if on_gpu else []),
        torch.enable_grad(),
    ):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield


def _require_batches(name: str, loader: Loader, module: nn.Module, device: torch.device) -> None:
    if isinstance(loader, Iterator) or not isinstance(loader, Sized):
        raise InputError(f"{name} must have a length and allow many passes, as a DataLoader does")
    match next(iter(loader), None):
        case (Tensor() as images, Tensor() as classes) if (
            images.dim() == 4
            and images.dtype == torch.float32
            and classes.shape == images.shape[:1]
            and not classes.is_floating_point()
        ):
            remedy = "Give it images of the shape that it takes"
            with torch.no_grad(), explaining(f"the module fails on a batch of {name}", remedy):
                scores = module(images.to(device))
        case _:
            raise InputError(
                f"each batch of {name} must be a pair of tensors: float32 images, (N, C, H, W), "
                f"and their class numbers, (N,)"
            )
    if not isinstance(scores, Tensor) or scores.dim() != 2 or scores.shape[1] < 2:
        raise ModelError("the module must return one tensor of scores, (N, classes)")
    if not 0 <= classes.min() <= classes.max() < scores.shape[1]:
        raise InputError(
            f"{name} has class numbers outside the module's 0 to {scores.shape[1] - 1}. "
            f"Give the module a last layer with one output a class"
        )
