"""Habits of binary networks' code that `torch.export` misreads, put into plain operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_DATA: Any = Tensor.data


class Traceable(nn.Module):
    """Gives the tensors among the module's results, in order and in the given shapes."""

    def __init__(self, module: nn.Module, shapes: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.module, self.shapes = module, shapes

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        with _PlainOperations() as mode:
            outputs = tensors_in(mode.current(self.module(*inputs)))
        pairs = zip(outputs, self.shapes, strict=True)
        return [y if y.shape == shape else y.reshape(shape) for y, shape in pairs]


def tensors_in(results: Any) -> list[Tensor]:
    return [y for y in tree_leaves(results) if isinstance(y, Tensor)]


class _PlainOperations(TorchFunctionMode):
    """After `x.data = y`, which a trace would miss, `y` stands wherever `x` is used.

    `x[mask] = number` becomes a selection, not a scatter whose size depends on the values.
    """

    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[int, tuple[Tensor, Tensor]] = {}  # holding `x` keeps its id its own

    def current(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda x: self._assigned.get(id(x), (x, x))[1], values)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == _DATA.__set__:
            self._assigned[id(args[0])] = args[0], self.current(args[1])
            return None
        if self._assigned:
            args, kwargs = self.current((args, kwargs))
        if func == _DATA.__get__:
            return args[0].detach()
        if func is Tensor.__setitem__ and _fills_a_mask(*args):
            return args[0].masked_fill_(*args[1:])
        return func(*args, **kwargs or {})


def _fills_a_mask(x: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == x.shape
    return is_mask and isinstance(value, int | float)
