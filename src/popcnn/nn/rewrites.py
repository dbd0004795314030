"""What `torch.export` and the ONNX exporter misread, get wrong or lack, put into plain operations.

A trace has shapes but no values. So the module first runs on real tensors, in a `DryRun`, which
notes the values that the trace will need. `Traceable` then rewrites each operation as it is traced.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Notes = defaultdict[Hashable, deque[Any]]  # for each call site, what its calls gave, in order
_DATA: Any = Tensor.data
_READ_ONE_ARGUMENT = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as)
_WRITE_ONE_ARGUMENT = (Tensor.__setitem__, _DATA.__set__)
READS = (
    Tensor.__bool__,
    Tensor.__float__,
    Tensor.__index__,
    Tensor.__int__,
    Tensor.allclose,
    Tensor.equal,
    Tensor.is_nonzero,
    Tensor.item,
    Tensor.tolist,
    torch.allclose,
    torch.equal,
    torch.is_nonzero,
)


def tensors_in(values: Any) -> list[Tensor]:
    """In order, from nested tuples, lists and dicts. A Brevitas `QuantTensor` is its value."""
    if type(values).__module__.startswith("brevitas.quant_tensor"):
        values = values.value
    if isinstance(values, Mapping):
        values = list(values.values())
    if isinstance(values, tuple | list):
        return [x for value in values for x in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def address(x: Tensor) -> int:
    """The same for a tensor and all its views."""
    return x.untyped_storage().data_ptr()


class TensorMode(TorchFunctionMode):
    """Sees each operation on tensors, also those that a wrapper such as `QuantTensor` makes."""

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # the wrapper goes first, and calls again with what it holds
        return self.call(func, args, kwargs or {})


class DryRun(TensorMode):
    """Notes what Python reads from constant tensors, as in `if self.flag`, and what probes find.

    A tensor is variable, not constant, if it was computed from `inputs`.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.notes: Notes = defaultdict(deque)
        # By address. Holding a storage stops another from being given the same address.
        self._variables = {address(x): x.untyped_storage() for x in inputs}
        self._has_read_a_variable = False  # after which any new tensor may depend on the inputs

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        written = tensors_in(args[0] if func in _WRITE_ONE_ARGUMENT else result)
        if written and self._is_variable(args[0] if func in _READ_ONE_ARGUMENT else (args, kwargs)):
            self._variables |= {address(y): y.untyped_storage() for y in written}
        if func in READS:
            self._has_read_a_variable |= self._is_variable((args, kwargs))
            if not self._has_read_a_variable:
                self.notes[_call_site(func)].append(result)
        elif func in PROBED_REWRITES:
            probe, _ = PROBED_REWRITES[func]
            self.notes[_call_site(func)].append(probe(*args, **kwargs))
        return result

    def _is_variable(self, values: Any) -> bool:
        return any(address(x) in self._variables for x in tensors_in(values) if x.numel())


class Traceable(nn.Module):
    """Gives the tensors among the module's results, in order and in the given shapes."""

    def __init__(self, module: nn.Module, shapes: Sequence[Sequence[int]], notes: Notes) -> None:
        super().__init__()
        self.module, self.shapes = module, shapes
        self.new_mode = partial(_PlainOperations, notes)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        with self.new_mode() as mode:
            outputs = mode.current(tensors_in(self.module(*inputs)))
        pairs = zip(outputs, self.shapes, strict=True)
        return [y if y.shape == shape else y.reshape(shape) for y, shape in pairs]


class _PlainOperations(TensorMode):
    """After `x.data = y`, which a trace would miss, `y` stands wherever `x` is used.

    `x[mask] = number` becomes a selection, not a scatter whose size depends on the values.
    """

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes: Notes = defaultdict(deque, {site: deque(notes[site]) for site in notes})
        # From the id of `x` to (x, y). Holding `x` stops another tensor from being given its id.
        self._assigned: dict[int, tuple[Tensor, Tensor]] = {}

    def current(self, values: Any) -> Any:
        if type(values) in (tuple, list):
            return type(values)(map(self.current, values))
        if type(values) is dict:
            return {key: self.current(value) for key, value in values.items()}
        return self._assigned.get(id(values), (values, values))[1]

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if func == _DATA.__set__:
            self._assigned[id(args[0])] = args[0], self.current(args[1])
            return None
        if self._assigned:
            args, kwargs = self.current((args, kwargs))
        if func == _DATA.__get__:
            return args[0].detach()
        if func is Tensor.__setitem__ and _fills_a_mask(*args):
            return args[0].masked_fill_(*args[1:])
        if func in READS and (noted := self._notes[_call_site(func)]):
            return noted.popleft()
        if func in PROBED_REWRITES and (noted := self._notes[_call_site(func)]):
            _, rewrite = PROBED_REWRITES[func]
            return rewrite(noted.popleft(), *args, **kwargs)
        name = ".".join(str(func).split(".")[:2])  # without its overload
        return REWRITES.get(func, _BY_NAME.get(name, func))(*args, **kwargs)


def _call_site(func: Callable[..., Any]) -> Hashable:
    """Order alone would not pair the calls, since libraries skip checks while they are traced."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") in (__package__, "torch"):
        frame = frame.f_back
    return func, frame and (frame.f_code, frame.f_lineno)


def _fills_a_mask(x: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == x.shape
    return is_mask and isinstance(value, int | float)


# The rewrites. Each takes the arguments of the function that it stands for, under the same names.

_MAX_POOLS = {1: torch.max_pool1d, 2: torch.max_pool2d, 3: torch.max_pool3d}
_MEAN_POOLS = {2: functional.avg_pool2d, 3: functional.avg_pool3d}


def _average_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The exporter ignores `divisor_override`."""
    pool, stride = _MEAN_POOLS[rank], stride or kernel_size
    means = pool(input, kernel_size, stride, padding, ceil_mode, count_include_pad)
    if divisor_override is None:
        return means
    sizes, strides, pads = (_per_axis(x, rank) for x in (kernel_size, stride, padding))
    border = []  # with which every window is whole, so that all means have one divisor
    for axis in range(-1, -rank - 1, -1):
        end = (means.shape[axis] - 1) * strides[axis] + sizes[axis]
        border += [pads[axis], max(end - pads[axis] - input.shape[axis], 0)]
    padded = functional.pad(input, border) if any(border) else input
    return pool(padded, sizes, strides) * (math.prod(sizes) / divisor_override)


def _adaptive_max_pool(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    lengths = input.shape[-rank:]
    counts = [count or n for count, n in zip(_per_axis(output_size, rank), lengths, strict=True)]
    sizes = []
    for axis, length, count in zip(range(-rank, 0), lengths, counts, strict=True):
        if length % count:  # lays the windows side by side; a short one repeats its last value
            starts = np.arange(count) * length // count
            ends = -(-np.arange(1, count + 1) * length // count)
            windows = starts[:, None] + np.arange((ends - starts).max())
            input = _gathered(input, axis, np.minimum(windows, ends[:, None] - 1).ravel().tolist())
        sizes.append(input.shape[axis] // count)
    return _MAX_POOLS[rank](input, sizes)


def _probe_interpolation(input: Tensor, **options: Any) -> list[Any] | None:
    """For each axis, the positions that PyTorch copies or the matrix that it applies, if needed.

    No formula gives the nearest positions: they vary with the kernel that PyTorch picks, by device,
    size and memory layout.
    """
    is_nearest = options["mode"].startswith("nearest")
    is_beyond_onnx = options["mode"] == "lanczos" or options["align_corners"]
    if not is_nearest and not (options["antialias"] and is_beyond_onnx):
        return None
    tables = []
    for axis, length in enumerate(input.shape[2:], 2):
        along = [length if other == axis else 1 for other in range(input.dim())]
        line = tuple(slice(None) if other == axis else 0 for other in range(2, input.dim()))
        if is_nearest:
            positions = torch.empty_like(input, dtype=torch.float32)
            positions.copy_(torch.arange(length).reshape(along))
            tables.append(functional.interpolate(positions, **options)[0, 0][line].long().tolist())
        else:
            impulses = torch.eye(length).reshape(length, *along[1:])
            impulses = impulses.expand(length, 1, *input.shape[2:])
            responses = (functional.interpolate(x[None], **options)[0, 0][line] for x in impulses)
            tables.append([response.tolist() for response in responses])
    return tables


def _interpolate(tables: list[Any] | None, input: Tensor, **options: Any) -> Tensor:
    """The exporter rounds positions otherwise than PyTorch, and drops fractional factors."""
    if tables is None:
        y: Tensor = functional.interpolate(input, **options)
        return y if options["mode"] == "area" else _linear_or_cubic(input, y.shape, **options)
    for axis, table in enumerate(tables, 2):
        if options["antialias"]:
            input = (input.movedim(axis, -1) @ input.new_tensor(table)).movedim(-1, axis)
        else:
            input = _gathered(input, axis, table)
    return input


def _linear_or_cubic(x: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    """Linear or cubic interpolation. Positions follow the given factor, not the rounded size."""
    is_cubic, antialias = options["mode"] == "bicubic", bool(options["antialias"])
    factors = [count / length for count, length in zip(shape, x.shape, strict=True)]
    if options["scale_factor"] is not None and not options["recompute_scale_factor"]:
        for axis, factor in enumerate(_per_axis(options["scale_factor"], x.dim() - 2), 2):
            # Only the plain cubic kernel resamples an axis that keeps its length.
            if shape[axis] != x.shape[axis] or (is_cubic and not antialias):
                factors[axis] = float(factor)
    return _resized(
        x,
        shape,
        factors,
        mode="cubic" if is_cubic else "linear",
        coordinate_transformation_mode=(
            "align_corners" if options["align_corners"] else "half_pixel"
        ),
        cubic_coeff_a=-0.5 if antialias else -0.75,
        antialias=int(antialias),
        exclude_outside=int(antialias),
    )


def _gathered(x: Tensor, axis: int, positions: list[int]) -> Tensor:
    factor = len(positions) // x.shape[axis]
    if positions != np.arange(x.shape[axis]).repeat(factor).tolist():
        return x.index_select(axis, torch.tensor(positions, device=x.device))
    factors = [factor if other == axis % x.dim() else 1 for other in range(x.dim())]
    shape = [length * factor for length, factor in zip(x.shape, factors, strict=True)]
    return _resized(x, shape, factors, mode="nearest")  # an even repetition, which costs nothing


def _resized(
    x: Tensor, shape: Sequence[int], factors: Sequence[float], **attributes: Any
) -> Tensor:
    """ONNX's `Resize`. It finds lengths in float32, so a factor may need its last bit changed."""
    scales = []
    for length, count, scale in zip(x.shape, shape, np.array(factors, np.float32), strict=True):
        while excess := int(np.float32(length) * scale) - count:
            scale = np.nextafter(scale, np.float32(-excess * np.inf))
        scales.append(float(scale))
    inputs = (x, None, torch.tensor(scales, dtype=torch.float32, device=x.device))
    return torch.onnx.ops.symbolic("Resize", inputs, attributes, dtype=x.dtype, shape=shape)


def _fake_quantize(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    """The exporter takes only some ranges, and only numbers for a scale."""
    scale = torch.as_tensor(scale, dtype=input.dtype, device=input.device)
    zero_point = torch.as_tensor(zero_point, device=input.device)
    steps, zero = input * scale.reciprocal(), zero_point.to(input.dtype)
    levels = (steps + zero).round() if zero_point.is_floating_point() else steps.round() + zero
    values: Tensor = (levels.clamp(quant_min, quant_max) - zero) * scale
    return values


def _fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    along = [-1] + [1] * (input.dim() - 1 - axis % input.dim())
    return _fake_quantize(
        input, scale.reshape(along), zero_point.reshape(along), quant_min, quant_max
    )


def _levels(input: Tensor, scale: Any, zero: Any, low: int, high: int, *_: Any) -> Tensor:
    """The exporter ignores the limits. The levels stay floats, for `_values` to read."""
    levels: Tensor = ((input * (1.0 / scale)).round() + zero).clamp(low, high)
    return levels.float()


def _values(input: Tensor, scale: Any, zero: Any, *_: Any, **__: Any) -> Tensor:
    values: Tensor = (input.float() - zero) * scale
    return values.float()


def _by_channel(
    rewrite: _Function,
    input: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    axis: int,
    *rest: Any,
    **options: Any,
) -> Any:
    along = [-1] + [1] * (input.dim() - 1 - axis % input.dim())
    zero = 0 if zeros is None else zeros.reshape(along).float()
    return rewrite(input, scales.reshape(along), zero, *rest, **options)


def _probe_fused_quantizer(
    input: Tensor, observer_on: Tensor, fake_quant_on: Tensor, *_: Any
) -> bool:
    return bool(fake_quant_on)


def _fused_quantizer(is_on: bool, input: Tensor, *arguments: Any) -> Tensor:
    """`torch.ao`'s observer and quantiser in one. The observer is off."""
    scale, zero_point, _, low, high, axis = arguments[4:10]
    return _fake_quantize_channels(input, scale, zero_point, axis, low, high) if is_on else input


def _split(input: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """The exporter makes a sequence of the parts, which the importer does not take."""
    if not isinstance(split_size, Sequence):
        length = input.shape[dim]
        split_size = [min(split_size, length - start) for start in range(0, length, split_size)]
    starts = itertools.accumulate(split_size, initial=0)
    return tuple(input.narrow(dim, *part) for part in zip(starts, split_size, strict=False))


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return _split(input, -(-input.shape[dim] // chunks), dim)


def _per_axis(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


_Function = Callable[..., Any]
REWRITES: Mapping[_Function, _Function] = {
    functional.avg_pool2d: partial(_average_pool, 2),
    functional.avg_pool3d: partial(_average_pool, 3),
    functional.adaptive_max_pool1d: partial(_adaptive_max_pool, 1),
    functional.adaptive_max_pool2d: partial(_adaptive_max_pool, 2),
    functional.adaptive_max_pool3d: partial(_adaptive_max_pool, 3),
    torch.chunk: _chunk,
    Tensor.chunk: _chunk,
    torch.split: _split,
    Tensor.split: _split,
    torch.fake_quantize_per_tensor_affine: _fake_quantize,
    torch.fake_quantize_per_channel_affine: _fake_quantize_channels,
}
# These exist only once `torch.ao` or `torchao` has defined them.
_BY_NAME: Mapping[str, _Function] = {
    "quantized_decomposed.quantize_per_tensor": _levels,
    "quantized_decomposed.dequantize_per_tensor": _values,
    "quantized_decomposed.quantize_per_channel": partial(_by_channel, _levels),
    "quantized_decomposed.dequantize_per_channel": partial(_by_channel, _values),
}
# A probe runs on real tensors. Its result is the rewrite's first argument.
PROBED_REWRITES: Mapping[_Function, tuple[_Function, _Function]] = {
    functional.interpolate: (_probe_interpolation, _interpolate),
    torch.fused_moving_avg_obs_fake_quant: (_probe_fused_quantizer, _fused_quantizer),
}
