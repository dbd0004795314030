"""One step of training a classifier. On a GPU it is a CUDA graph, so it never waits for Python."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from popcnn.graph.tensor import Array
from popcnn.nn.optimizer import Optimizer, has_fast_bfloat16

_LABEL_SMOOTHING = 0.1
_TEMPERATURE = 2.0
_MIXED_SHARE = 0.5  # of the images, under CutMix
_CALLS_BEFORE_CAPTURE = 3  # in which libraries compile, choose kernels and allocate


class Step:
    """Trains `network` on a batch: towards its labels, or towards the scores of a `teacher`.

    With `compiles`, both go through `torch.compile`, which takes most of a minute. `captures`
    must be off for a network that reads values on the host, or that exchanges with other workers.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: Optimizer,
        teacher: nn.Module | None = None,
        *,
        compiles: bool = False,
        captures: bool = True,
    ) -> None:
        self._optimizer = optimizer
        self._network = _compiled(network) if compiles else network
        self._teacher: Callable[[Tensor], Tensor] | None = None
        if teacher is not None:
            self._teacher = _compiled(teacher.eval()) if compiles else teacher.eval()
        self._call = Graphed(self._learn) if captures else self._learn

    def __call__(self, inputs: Tensor, targets: Tensor, rate: float) -> Tensor:
        """The loss, which the next call may overwrite. The network must be in training mode.

        `targets` has each image's class, or its share of each class. `rate` is a share of the
        optimiser's peak.
        """
        self._optimizer.set_rate(rate)
        return self._call(inputs, targets)

    def _learn(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with mixed_precision(inputs.device):
            with torch.no_grad():
                taught = None if self._teacher is None else self._teacher(inputs).float()
            scores = self._network(inputs).float()
        loss = label_loss(scores, targets) if taught is None else distillation_loss(scores, taught)
        torch.autograd.backward(loss)
        self._optimizer.step()
        return loss.detach()


def label_loss(scores: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(scores, targets, label_smoothing=_LABEL_SMOOTHING)


def distillation_loss(scores: Tensor, taught: Tensor) -> Tensor:
    ours, theirs = ((x / _TEMPERATURE).log_softmax(1) for x in (scores, taught))
    divergence = nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    return divergence * _TEMPERATURE**2


class Graphed:
    """A function of tensors that, on a GPU, is captured after a few calls and then replayed.

    Arguments of other shapes than the first call's run without the graph.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self._calls = function, 0
        self._arguments: list[Tensor] = []

    def __call__(self, *arguments: Tensor) -> Tensor:
        if not arguments[0].is_cuda:
            return self._function(*arguments)
        if not self._arguments:
            self._arguments = [x.clone() for x in arguments]
            self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
        if [x.shape for x in arguments] != [x.shape for x in self._arguments]:
            return self._function(*arguments)
        for own, given in zip(self._arguments, arguments, strict=True):
            own.copy_(given)
        self._calls += 1
        if self._calls <= _CALLS_BEFORE_CAPTURE:
            return self._warm_up()
        if self._calls == _CALLS_BEFORE_CAPTURE + 1:
            # Other threads, such as a loader's, may use the GPU meanwhile.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._result = self._function(*self._arguments)
        self._graph.replay()
        return self._result

    def _warm_up(self) -> Tensor:
        """On the stream of the capture, since libraries keep a workspace for each stream."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = self._function(*self._arguments)
        torch.cuda.synchronize()
        return result


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16, where that is faster."""
    is_fast = has_fast_bfloat16(device)
    dtype = torch.bfloat16 if is_fast else None
    return torch.autocast(device.type, dtype, enabled=is_fast, cache_enabled=False)


def _compiled(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """PyTorch's compiler needs Triton and a C compiler, which not every install has."""
    function: Callable[[Tensor], Tensor] = torch.compile(module, dynamic=False)

    def call(x: Tensor) -> Tensor:
        nonlocal function
        try:
            return function(x)
        except RuntimeError as error:
            if function is module or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"torch.compile failed, so training is slower: {reason}", stacklevel=1)
        function = module
        return call(x)

    return call


def draw_boxes(random: np.random.Generator, count: int, height: int, width: int) -> Array:
    """For `cutmix`: (count, 4), each a top, a bottom, a left and a right. Some are empty."""
    sizes = np.array([height, width])
    reach = np.sqrt(random.random((count, 1))) * (random.random((count, 1)) < _MIXED_SHARE)
    centres = random.random((count, 2))
    edges = np.stack([centres - reach / 2, centres + reach / 2], axis=2).clip(0, 1)
    return np.asarray(np.rint(edges * sizes[:, None]), np.int64).reshape(count, 4)


def cutmix(inputs: Tensor, classes: Tensor, boxes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Fills each image's box from the image before it. Gives its share of `count` classes too."""
    height, width = inputs.shape[2:]
    top, bottom, left, right = boxes[:, :, None, None, None].unbind(1)
    rows = torch.arange(height, device=inputs.device)[:, None]
    columns = torch.arange(width, device=inputs.device)
    inside = ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))
    shares = ((bottom - top) * (right - left)).reshape(-1, 1) / (height * width)
    own = (classes[:, None] == torch.arange(count, device=inputs.device)).float()
    mixed = torch.where(inside, inputs.roll(1, 0), inputs, out=torch.empty_like(inputs))
    return mixed, own.lerp(own.roll(1, 0), shares)
