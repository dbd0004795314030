"""What is needed to watch a module's operations, and the tensors that they take and give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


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
