"""`from_torch`: from any PyTorch module to a `Model`."""

from __future__ import annotations

import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from popcnn.errors import InputError, ModelError, how_to_install
from popcnn.nn.comparing import require_same_answers
from popcnn.nn.tracing import isolated, trace_to_onnx, unwrapped
from popcnn.runtime.loading import model_from_onnx
from popcnn.runtime.model import Model


def from_torch(module: nn.Module, example: Any, *, zero_sign: int | None = None) -> Model:
    """What `module` computes in eval mode, for any batch size. The module stays as it is.

    `example` is a batch of floats for it, or a tuple with one for each input. `zero_sign` is what
    a bare `torch.sign` is to give for 0, +1 or -1, so that its result fits in a bit.
    A model that differs from the module, on the example or on random input, is a `ModelError`.
    """
    if not isinstance(module, nn.Module):
        raise ModelError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    require_exporter()
    module = unwrapped(module)
    given = example if isinstance(example, tuple | list) and example else [example]
    name, examples = type(module).__name__, [_first_of_batch(x) for x in given]
    with isolated(module, examples):
        trace = trace_to_onnx(module, examples, name)
        model = model_from_onnx(trace.proto, name=name, zero_sign=zero_sign)
        exact = model
        if zero_sign is not None:  # which asks for other answers than the module's
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exact = model_from_onnx(trace.proto, name=name)
        require_same_answers(exact, trace.module, trace.examples, trace.layers)
    return model


def require_exporter() -> None:
    if importlib.util.find_spec("onnxscript") is None:
        raise ModelError(f"PyTorch's exporter needs onnxscript. {how_to_install('train')}")


def _first_of_batch(example: Any) -> Tensor:
    x = torch.as_tensor(example) if hasattr(example, "__array__") else None
    if x is None or not x.is_floating_point() or x.dim() < 2 or not x.numel():
        found = type(example).__name__ if x is None else f"{x.dtype} of shape {tuple(x.shape)}"
        raise InputError(
            f"an example is a batch of floats, such as torch.randn(1, 3, 224, 224), not {found}"
        )
    return x[:1]
