"""Compares a converted model with the module that it came from.

Equal outputs settle it. Unequal ones do not: a value within rounding of a threshold may fall on
either side, and in a binary network that one flip can change every score. So the module runs again,
and each submodule's result is compared with the model's and then replaced by it, which keeps a flip
from spreading. A difference is a fault unless noise a little above rounding, added to the module's
own arithmetic, moves that result about as far.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from popcnn.errors import ModelError
from popcnn.graph.tensor import Array
from popcnn.nn.rewrites import TensorMode, address, tensors_in
from popcnn.runtime.engine import Engine
from popcnn.runtime.model import Model

# Shares of a tensor's size. Distances and sizes are Euclidean norms.
_TOLERANCE = 1e-4
_NOISE = 1e-5
_SAME_ORDER = 0.25  # a layer that is farther off may be stored in another order
_NOISE_MARGIN = 4  # how many times the noise's effect a difference may be
_NOISE_SEEDS = 4


def require_same_answers(
    model: Model, module: nn.Module, examples: Sequence[Tensor], layers: Mapping[str, str]
) -> None:
    """On the examples and on random input. `layers` names the layer that ends each submodule."""
    engine, generator = model.compile("reference"), torch.Generator().manual_seed(0)
    trials = {"the example": examples, "random input": [_like(x, generator) for x in examples]}
    for title, inputs in trials.items():
        with _full_precision():
            fault = _Trial(engine, module, inputs).fault(layers)
        if fault:
            raise ModelError(
                f"the model of {type(module).__name__} gives other answers than the module does: "
                f"on {title}, {fault}"
            )


class _Trial:
    def __init__(self, engine: Engine, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        self._engine, self._module, self._inputs = engine, module, inputs
        self._arrays = [x.cpu().numpy() for x in inputs]

    def fault(self, layers: Mapping[str, str]) -> str | None:
        try:
            expected = self._run()
        except Exception:  # it ran on the example, so this is random input that it refuses
            return None
        results = self._engine(*self._arrays)
        outputs = _numbered(results if isinstance(results, tuple) else [results])
        if _agree(outputs, expected):
            return None
        calls: Counter[str] = Counter()
        if not _agree(self._run(layers, lambda path, y: calls.update([path])), expected):
            return "the module's answers change from call to call. Remove its randomness or state"
        traced = self._engine.trace(*self._arrays)
        once = {path: layers[path] for path, count in calls.items() if count == 1}
        return self._first_fault({x: traced[once[x]] for x in once if once[x] in traced}, outputs)

    def _first_fault(self, layers: Mapping[str, Array], outputs: Mapping[str, Array]) -> str | None:
        """`layers` is the model's result for each submodule."""
        expected, in_order = self._run_in_step(layers)
        if any(np.isnan(y).any() for y in expected.values()):
            return None  # the input is outside the module's domain
        found = {_title(path): y for path, y in layers.items()} | dict(outputs)
        direct = {*map(_title, in_order), *outputs}
        errors = {
            title: _distance(found[title], y)
            if title in direct
            else _distance(np.sort(found[title], None), np.sort(y, None))
            for title, y in expected.items()
        }
        suspects = [x for x in errors if errors[x] > _TOLERANCE * _size(expected[x])]
        # Noise and its opposite push each value across a threshold that it nearly touches.
        for noise in ((seed, way) for seed in range(_NOISE_SEEDS) for way in (1, -1)):
            if not suspects:
                break
            noisy, _ = self._run_in_step(layers, in_order, noise)
            suspects = [
                x for x in suspects if errors[x] > _NOISE_MARGIN * _distance(noisy[x], expected[x])
            ]
        if not suspects:
            return None
        share = errors[suspects[0]] / max(_size(expected[suspects[0]]), _size(found[suspects[0]]))
        return (
            f"{suspects[0]} differs by {100 * share:.3g}%, which rounding does not explain. "
            f"Use other operations there, and please report this"
        )

    def _run_in_step(
        self,
        layers: Mapping[str, Array],
        in_order: set[str] | None = None,
        noise: tuple[int, int] | None = None,
    ) -> tuple[dict[str, Array], set[str]]:
        """Each submodule's result and the outputs; and the submodules that took the model's."""
        results, replaced = {}, set()

        def exchange(path: str, y: Tensor) -> None:
            if layers[path].size != y.numel():
                return
            theirs = results[_title(path)] = _array(y)
            ours = layers[path].reshape(y.shape)
            is_near = _distance(ours, theirs) <= _SAME_ORDER * _size(theirs - theirs.mean())
            if is_near if in_order is None else path in in_order:
                replaced.add(path)
                y.copy_(torch.from_numpy(ours).clone())  # the clone gets the noise

        outputs = self._run(layers, exchange, noise)
        return results | outputs, replaced

    def _run(
        self,
        paths: Mapping[str, Any] | None = None,
        visit: Callable[[str, Tensor], None] | None = None,
        noise: tuple[int, int] | None = None,
    ) -> dict[str, Array]:
        """The module's outputs. `visit` sees the results of the submodules at `paths`."""

        def hook(path: str, layer: nn.Module, arguments: Any, result: Any) -> None:
            # An expanded tensor cannot be written to.
            if visit and len(found := tensors_in(result)) == 1 and all(found[0].stride()):
                visit(path, found[0])

        inputs = [x.clone() for x in self._inputs]
        with contextlib.ExitStack() as stack:
            for path, layer in self._module.named_modules():
                if paths and path in paths:
                    stack.enter_context(layer.register_forward_hook(partial(hook, path)))
            if noise:
                stack.enter_context(_Noise(*noise))
            outputs = tensors_in(self._module(*inputs))
        return _numbered([_array(y) for y in outputs])


class _Noise(TensorMode):
    """Disturbs each new float tensor, by an amount that suits sums in which terms cancel."""

    def __init__(self, seed: int, direction: int) -> None:
        super().__init__()
        self._generator, self._direction = torch.Generator().manual_seed(seed), direction

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        y = func(*args, **kwargs)
        if isinstance(y, Tensor) and y.is_floating_point() and y.numel() > 1:
            # Drawn for every result, so that both directions get the same numbers.
            draws = torch.randn(y.shape, generator=self._generator, device="cpu").to(y.device)
            is_new = address(y) not in map(address, tensors_in((args, kwargs)))
            if is_new and not torch.equal(y, y.round()):  # whole numbers are exact
                sizes = y.nan_to_num(0, 0, 0).abs()
                y += draws * (sizes + sizes.mean()) * (_NOISE * self._direction)
        return y


def _like(example: Tensor, generator: torch.Generator) -> Tensor:
    """Random values within the example's range; or around its value, if it has only one."""
    low, high = float(example.min()), float(example.max())
    x = torch.empty(example.shape, dtype=torch.float32, device="cpu")
    if 0 < high - low < np.inf:
        return x.uniform_(low, high, generator=generator).to(example.device)
    return x.normal_(low, generator=generator).to(example.device)


def _title(path: str) -> str:
    return f"layer {path!r}"


def _numbered(outputs: Sequence[Array]) -> dict[str, Array]:
    return {f"output {index}": y for index, y in enumerate(outputs)}


def _array(x: Tensor) -> Array:
    return x.numpy(force=True).astype(np.float64)


def _agree(found: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
    return all(_distance(found[x], y) <= _TOLERANCE * _size(y) for x, y in expected.items())


def _size(x: Array) -> float:
    return float(np.linalg.norm(x[np.isfinite(x)]))


def _distance(found: Array, expected: Array) -> float:
    """Over the finite expected values. Infinite where a found one is not finite."""
    is_finite = np.isfinite(expected.ravel())
    distance = float(np.linalg.norm(found.ravel()[is_finite] - expected.ravel()[is_finite]))
    return np.inf if np.isnan(distance) else distance


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """A GPU's convolutions round to TF32 by default, and a program may have asked for more."""
    backends: Any = torch.backends
    libraries = (backends.cudnn, backends.mkldnn)
    settings = [backends.cuda.matmul, backends.mkldnn.matmul]
    settings += [setting for library in libraries for setting in (library.conv, library.rnn)]
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
        yield
