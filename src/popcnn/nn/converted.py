"""A module from `torch.ao`'s `convert`, as one that computes on floats and rounds them.

`torch.export` traces neither quantised tensors nor packed weights. So the module runs once, and
each operation on its input is recorded with a form for floats and the grid of its result.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from popcnn.errors import ModelError
from popcnn.nn.rewrites import READS, TensorMode, tensors_in

_Function = Callable[..., Any]
_MOST_OFF = 0.01  # the share of an operation's results that may be off by more than one step
# Their results are on their input's grid already.
_KEEP_GRID = re.compile("relu_?$|max_pool|flatten|view|reshape|permute|contiguous|dropout|chunk")


def is_converted(module: nn.Module) -> bool:
    return any(
        re.match(r"torch\.ao\.nn\..*quantized", type(layer).__module__)
        or any(isinstance(value, torch.ScriptObject) for value in vars(layer).values())
        for layer in module.modules()
    )


def on_floats(module: nn.Module, examples: Sequence[Tensor]) -> nn.Module:
    """Its submodules have the same names. It gives a list of the module's results."""
    inputs = [x.clone() for x in examples]
    recorder = _Recorder(inputs)
    replay: _Replay = type(type(module).__name__, (_Replay,), {})()  # errors give its name
    with contextlib.ExitStack() as stack:
        for path, layer in module.named_modules():
            if path:
                replay.set_submodule(path, _Scope())
            stack.enter_context(layer.register_forward_pre_hook(partial(recorder.enter, path)))
            stack.enter_context(layer.register_forward_hook(recorder.leave))
        with recorder:
            outputs = tensors_in(module(*inputs))
    replay.steps, replay.results = recorder.steps, recorder.with_slots(outputs)
    return replay


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor: the inputs come first, and then each step's results."""

    number: int


@dataclass(frozen=True)
class _Step:
    path: str  # of the module that makes the call
    function: _Function
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    grid: tuple[float, int, int, int] | None  # the scale, the zero point and the limits

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        y = self.function(*args, **kwargs)
        return torch.fake_quantize_per_tensor_affine(y, *self.grid) if self.grid else y


class _Scope(nn.Module):
    """Only names the steps that it runs."""

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()


class _Replay(nn.Module):
    steps: list[_Step]
    results: list[_Slot | Tensor]

    def forward(self, *inputs: Tensor) -> Any:
        values = list(inputs)
        filled = partial(_mapped, lambda x: values[x.number] if isinstance(x, _Slot) else x)
        for step in self.steps:
            run = partial(step.run, *filled(step.arguments))
            values += tensors_in(self.get_submodule(step.path)(run) if step.path else run())
        return filled(self.results)


class _Recorder(TensorMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self._paths: list[str] = []
        self._tensors = list(inputs)  # holding them keeps their ids apart
        self._slots = {id(x): _Slot(number) for number, x in enumerate(inputs)}

    def enter(self, path: str, *_: Any) -> None:
        self._paths.append(path)

    def leave(self, *_: Any) -> None:
        self._paths.pop()

    def with_slots(self, values: Any) -> Any:
        return _mapped(lambda x: self._slots.get(id(x)) or _as_floats(x), values)

    def call(self, func: _Function, args: Any, kwargs: Any) -> Any:
        y = func(*args, **kwargs)
        if not any(id(x) in self._slots for x in tensors_in((args, kwargs))):
            return y
        if func in READS or (func is Tensor.__setitem__ and id(args[0]) not in self._slots):
            raise ModelError(
                f"layer {self._paths[-1]!r} reads its input's values in Python, or writes them "
                f"into a constant. Use operations on tensors there"
            )
        if tensors_in(y) or func is Tensor.__setitem__:
            self._record(func, args, kwargs, y)
        return y

    def _record(self, func: _Function, args: Any, kwargs: Any, y: Any) -> None:
        name, path, grid = func.__name__, self._paths[-1], None
        if isinstance(y, Tensor) and y.is_quantized and not _KEEP_GRID.match(name):
            limits = torch.iinfo(y.dtype)
            grid = y.q_scale(), y.q_zero_point(), limits.min, limits.max
        step = _Step(path, _float_form(func, args, path), self.with_slots((args, kwargs)), grid)
        if grid:
            errors = (step.run(*_mapped(_as_floats, (args, kwargs))) - y.dequantize()).abs()
            if (errors > 1.5 * grid[0]).float().mean() > _MOST_OFF:
                raise ModelError(
                    f"in layer {path!r}, PyTorch's quantised {name} differs from the same step "
                    f"on floats. If its sums saturate on this CPU, quantise with reduce_range"
                )
        self.steps.append(step)
        for tensor in tensors_in(y):
            self._slots[id(tensor)] = _Slot(len(self._tensors))
            self._tensors.append(tensor)


def _mapped(change: _Function, values: Any) -> Any:
    if type(values) in (tuple, list):
        return type(values)(_mapped(change, value) for value in values)
    if type(values) is dict:
        return {key: _mapped(change, value) for key, value in values.items()}
    return change(values)


def _as_floats(x: Any) -> Any:
    """Packed weights are part of a step's function."""
    if isinstance(x, Tensor):
        return x.dequantize() if x.is_quantized else x.detach().clone()
    return None if isinstance(x, torch.ScriptObject) else x


def _float_form(func: _Function, args: Sequence[Any], path: str) -> _Function:
    """It takes the same arguments, and ignores the result's scale and zero point."""
    if func in (torch.quantize_per_tensor, torch.dequantize, Tensor.dequantize):
        return lambda x, *_, **__: x
    library, _, name = str(func).partition(".")
    if library != "quantized":
        return func
    stem = name if name in _QUANTIZED else name.removesuffix("_relu")
    if re.fullmatch(r"conv(_transpose)?\dd|linear", stem):
        plain = _with_weights(stem, args[1])
    elif (known := _QUANTIZED.get(re.sub(r"\dd$|_scalar$", "", stem))) is not None:
        plain = known
    else:
        raise ModelError(
            f"layer {path!r} runs quantized.{name}, which popcnn does not convert. Convert the "
            f"module with fake quantizers, from before torch.ao's convert"
        )
    return plain if stem == name else lambda *args, **kwargs: plain(*args, **kwargs).relu()


def _with_weights(name: str, packed: Any) -> _Function:
    parameters = _mapped(_as_floats, tuple(packed.unpack()))
    settings = [] if name == "linear" else ["stride", "padding", "dilation", "groups"]
    settings += ["output_padding"] * ("transpose" in name)
    options = {setting: getattr(packed, setting)() for setting in settings}
    if name.endswith("1d"):  # it is packed as a window of one row
        parameters = parameters[0].squeeze(2), parameters[1]
        options = {key: x[1:] if isinstance(x, list) else x for key, x in options.items()}
    return lambda x, *_, **__: getattr(functional, name)(x, *parameters, **options)


# The operations of `torch.ops.quantized` without packed weights.
_QUANTIZED: Mapping[str, _Function] = {
    "add": lambda x, y, *_, **__: x + y,
    "mul": lambda x, y, *_, **__: x * y,
    "matmul": lambda x, y, *_, **__: x @ y,
    "cat": lambda parts, dim, *_, **__: torch.cat(parts, dim),
    "batch_norm": lambda x, weight, bias, mean, variance, epsilon, *_: functional.batch_norm(
        x, mean, variance, weight, bias, eps=epsilon
    ),
    "group_norm": lambda *args: functional.group_norm(*args[:5]),
    "layer_norm": lambda x, shape, weight, bias, eps, **_: functional.layer_norm(
        x, shape, weight, bias, eps
    ),
    "relu6": lambda x, *_: functional.relu6(x),
    "hardswish": lambda x, *_: functional.hardswish(x),
    "sigmoid": lambda x, *_: torch.sigmoid(x),
    "softmax": lambda x, dim, *_: torch.softmax(x, dim),
    "elu": lambda x, scale, zero, *alpha: functional.elu(x, *alpha),
    "leaky_relu": lambda x, slope, *_: functional.leaky_relu(x, slope),
    "prelu": lambda x, slopes, *_: functional.prelu(x, slopes),
}
