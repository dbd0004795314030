"""Habits of networks' code that `torch.export` misreads or refuses, put into plain operations.

A trace has shapes but no values. So the module first runs on real tensors, in a `DryRun`, which
notes the values that the trace will need.
"""

from __future__ import annotations

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from popcnn.nn.rewrites import PROBED_REWRITES, REWRITES

Notes = defaultdict[Hashable, deque[Any]]  # for each call site, what its calls gave, in order
_DATA: Any = Tensor.data
_READ_ONE_ARGUMENT = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as)
_WRITE_ONE_ARGUMENT = (Tensor.__setitem__, _DATA.__set__)
_READS = (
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
        if func in _READS:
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
        if func in _READS and (noted := self._notes[_call_site(func)]):
            return noted.popleft()
        if func in PROBED_REWRITES and (noted := self._notes[_call_site(func)]):
            _, rewrite = PROBED_REWRITES[func]
            return rewrite(noted.popleft(), *args, **kwargs)
        return REWRITES.get(func, func)(*args, **kwargs)


def _call_site(func: Callable[..., Any]) -> Hashable:
    """Order alone would not pair the calls, since libraries skip checks while they are traced."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") in (__package__, "torch"):
        frame = frame.f_back
    return func, frame and (frame.f_code, frame.f_lineno)


def _fills_a_mask(x: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == x.shape
    return is_mask and isinstance(value, int | float)
