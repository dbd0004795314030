"""From a PyTorch module to an ONNX graph in memory, through `torch.export`."""

from __future__ import annotations

import ast
import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from popcnn.errors import ModelError
from popcnn.nn.idioms import Traceable, tensors_in

if TYPE_CHECKING:
    from onnx import ModelProto

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_TOLERANCE = 1e-4  # of an output's largest value


def trace_to_onnx(module: nn.Module, examples: Sequence[Tensor], name: str) -> ModelProto:
    """What `module` computes in eval mode and float32. It stays as it is."""
    with _explaining(f"{name} cannot be copied", "Make copy.deepcopy work on it"):
        traced, eager = _private_copy(module), _private_copy(module)
    device = next((t.device for t in (*eager.parameters(), *eager.buffers())), examples[0].device)

    def inputs() -> tuple[Tensor, ...]:  # new each time, since a module may write to them
        return tuple(x.detach().to(device, torch.float32, copy=True) for x in examples)

    with torch.no_grad(), torch.autocast(device.type, enabled=False), _quietly():
        with _explaining(f"{name} fails on the example", "Give it a batch, as you would a call"):
            expected = tensors_in(eager(*inputs()))
        if not expected:
            raise ModelError(f"{name} must return a tensor, or a tuple, list or dict of tensors")
        expected = _with_batch_axes(expected, eager, inputs())
        traceable = Traceable(traced, [y.shape for y in expected])
        remedy = "Its steps and shapes must not depend on the values in its tensors"
        with _explaining(f"torch.export cannot trace {name}", remedy):
            program = torch.export.export(traceable, inputs(), strict=False)
            found = program.module()(*inputs())
        _require_same(found, expected, name)
        with _explaining(f"PyTorch cannot write {name} as ONNX", "Use other operations there"):
            # The optimiser would fold batch norms into +-1 weights, and so round their sums.
            exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
            assert exported is not None
    _name_after_modules(exported.model.graph)
    return exported.model_proto


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and the data-parallel wrappers."""
    inner = module.module if isinstance(module, _WRAPPERS) else module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def _private_copy(module: nn.Module) -> nn.Module:
    # deepcopy refuses computed tensors, such as a weight that a hook keeps up to date.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(t): t.detach().clone() for t in attributes if torch.is_tensor(t) and t.grad_fn}
    return copy.deepcopy(module, computed).float().eval()


def _name_after_modules(graph: Any) -> None:
    """A module's last value gets its name, such as `blocks.0.conv`; the others, names within it."""
    taken = {*graph.initializers, *(value.name for value in graph.inputs)}
    for node in reversed(graph):
        # From the root to the operation itself, such as "", "module", "module.conv", "conv2d".
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        path = scopes[-2].partition(".")[2] if len(scopes) > 1 else ""
        for value in node.outputs:
            if path and path not in taken:
                value.name = path
            elif path:
                value.name = f"{path}.{value.name}"
            while value.name in taken:
                value.name += "_"
            taken.add(value.name)
        node.name = node.outputs[0].name


def _with_batch_axes(
    outputs: list[Tensor], module: nn.Module, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """A bare `squeeze()` drops a batch of one. A batch of two shows the shapes that were meant."""
    if all(y.shape[:1] == (1,) for y in outputs):
        return outputs
    try:
        pairs = tensors_in(module(*(torch.cat([x, x]) for x in inputs)))
    except Exception:  # it was written for one picture at a time, so these are its shapes
        return outputs
    return [
        y.reshape(pair[:1].shape) if pair.shape[:1] == (2,) and pair[0].numel() == y.numel() else y
        for y, pair in zip(outputs, pairs, strict=True)
    ]


def _require_same(found: Sequence[Tensor], expected: Sequence[Tensor], name: str) -> None:
    for a, b in zip(map(Tensor.double, found), map(Tensor.double, expected), strict=True):
        margin = _TOLERANCE * float(b.nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
        if a.shape != b.shape or not torch.allclose(a, b, 0, margin, equal_nan=True):
            raise ModelError(
                f"torch.export's trace of {name} gives other answers than the module does. "
                f"Remove randomness, and work that it does outside PyTorch's operations"
            )


@contextlib.contextmanager
def _explaining(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the module's own code runs here, and may raise anything
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
        raise ModelError(f"{failure}: {reason}. {remedy}") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs, warns and prints about its own workings."""
    earlier = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(earlier)
