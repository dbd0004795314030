"""`from_torch`: from any PyTorch module to a `Model`.

A copy of the module is traced by `torch.export` and written as ONNX in memory, which is loaded as
any ONNX file is. `rewrites` mends what the exporter gets wrong, and `comparing` checks the result
against the module.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from popcnn.errors import InputError, ModelError, how_to_install
from popcnn.nn.comparing import require_same_answers
from popcnn.nn.converted import is_converted, on_floats
from popcnn.nn.rewrites import DryRun, Traceable, tensors_in
from popcnn.runtime.model import Model, model_from_onnx

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_GIVE_A_BATCH = "Give it a batch, as you would a call"


def from_torch(module: nn.Module, example: Any, *, zero_sign: int | None = None) -> Model:
    """What `module` computes in eval mode, for any batch size. The module stays as it is.

    `example` is a batch of floats for it, or a tuple with one for each input. `zero_sign` is what
    a bare `torch.sign` is to give for 0, +1 or -1, so that its result fits in a bit.
    A model that differs from the module, on the example or on random input, is a `ModelError`.
    """
    if not isinstance(module, nn.Module):
        raise ModelError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    require_exporter()
    module = _unwrapped(module)
    given = example if isinstance(example, tuple | list) and example else [example]
    name, examples = type(module).__name__, [_first_of_batch(x) for x in given]
    device = next((t.device for t in (*module.parameters(), *module.buffers())), examples[0].device)
    examples = [x.detach().to(device, torch.float32, copy=True) for x in examples]
    gpus = [device] if device.type == "cuda" else []  # whose random state is put back too
    with torch.random.fork_rng(gpus), torch.no_grad(), torch.autocast(device.type, enabled=False):
        with explaining(f"{name} cannot be copied", "Make copy.deepcopy work on it"):
            traced, eager = _private_copy(module), _private_copy(module)
        if is_converted(eager):
            with _quietly(), explaining(f"{name} fails on the example", _GIVE_A_BATCH):
                traced, eager = on_floats(traced, examples), on_floats(eager, examples)
        exported = _trace_to_onnx(traced, eager, examples, name)
        layers = _name_after_modules(exported.model.graph)
        proto = exported.model_proto
        model = model_from_onnx(proto, name=name, zero_sign=zero_sign)
        exact = model
        if zero_sign is not None:  # it changes the answers on purpose, so compare without it
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exact = model_from_onnx(proto, name=name)
        require_same_answers(exact, eager, examples, layers)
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


def _trace_to_onnx(
    traced: nn.Module, eager: nn.Module, examples: Sequence[Tensor], name: str
) -> torch.onnx.ONNXProgram:
    """Takes two copies of the module: one to trace, and one to run on real tensors first."""

    def inputs() -> tuple[Tensor, ...]:  # new each time, since a module may write to them
        return tuple(x.clone() for x in examples)

    with _quietly():
        given = inputs()
        with explaining(f"{name} fails on the example", _GIVE_A_BATCH), DryRun(given) as dry_run:
            expected = tensors_in(eager(*given))
        if not expected:
            raise ModelError(f"{name} must return a tensor, or a tuple, list or dict of tensors")
        expected = _with_batch_axes(expected, eager, inputs())
        traceable = Traceable(traced, [y.shape for y in expected], dry_run.notes)
        remedy = "Its steps and shapes must not depend on the values of its input"
        with explaining(f"torch.export cannot trace {name}", remedy):
            program = torch.export.export(traceable, inputs(), strict=False)
        with explaining(f"PyTorch cannot write {name} as ONNX", "Use other operations there"):
            # The optimiser would fold batch norms into +-1 weights, and so round their sums.
            exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
            assert exported is not None
    return exported


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and the data-parallel wrappers."""
    is_compiled = type(module).__name__ == "OptimizedModule"
    is_wrapper = is_compiled or isinstance(module, _WRAPPERS)
    return _unwrapped(next(module.children())) if is_wrapper else module


def _private_copy(module: nn.Module) -> nn.Module:
    """In eval mode and float32."""
    # deepcopy refuses computed tensors, such as a weight that a hook keeps up to date.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(t): t.detach().clone() for t in attributes if torch.is_tensor(t) and t.grad_fn}
    private = copy.deepcopy(module, computed).float().eval()
    for path, layer in private.named_modules():
        # Eval mode does not stop a quantiser of `torch.ao` from adjusting its scale at each call.
        if dict(layer.named_buffers(recurse=False)).get("observer_enabled", False):
            layer.get_buffer("observer_enabled").zero_()
            lowest = dict(layer.named_buffers()).get("activation_post_process.min_val")
            if lowest is not None and not lowest.isfinite().any():
                layer.register_forward_pre_hook(partial(_refuse_to_run, path))
    return private


def _refuse_to_run(path: str, *_: Any) -> None:
    raise ModelError(
        f"the quantiser {path!r} has seen no data, so it has no scale. "
        f"Train the module, or run it on some batches, before you convert it"
    )


def _name_after_modules(graph: Any) -> dict[str, str]:
    """A module's last value gets its name, such as `blocks.0.conv`; the others, names within it.

    Returns the last value of each module, which may be that of a module within it.
    """
    last: dict[str, str] = {}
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
        for scope in scopes[2:-1]:
            last.setdefault(scope.partition(".")[2], node.name)
    return last


def _with_batch_axes(
    outputs: list[Tensor], module: nn.Module, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """A bare `squeeze()` drops a batch of one. A batch of two shows the shapes that were meant."""
    if all(y.shape[:1] == (1,) for y in outputs):
        return outputs
    try:
        pairs = tensors_in(module(*(torch.cat([x, x]) for x in inputs)))
    except Exception:  # it was written for one image at a time, so these are its shapes
        return outputs
    return [
        y.reshape(pair[:1].shape) if pair.shape[:1] == (2,) and pair[0].numel() == y.numel() else y
        for y, pair in zip(outputs, pairs, strict=True)
    ]


@contextlib.contextmanager
def explaining(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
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
