"""`load`: from a file, or from the name of a pretrained model, to a `Model`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from popcnn import errors
from popcnn.backends import cache
from popcnn.errors import naming
from popcnn.formats import Progress
from popcnn.formats.readers import Options, is_onnx, is_tflite, read_model, require_suited_options
from popcnn.graph.arguments import integers
from popcnn.graph.file import network_bytes, network_from_bytes
from popcnn.graph.network import Network
from popcnn.limits import reporting_memory
from popcnn.runtime.import_cache import cached_import, installation_of
from popcnn.runtime.model import Model, recognized

_TIMM, _ZOO = "timm:", "zoo:"


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    input_shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    pad_value: int | None = None,
    zero_sign: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Reads `.popcnn`, ONNX or TFLite; or, with `weights`, a Darknet `.cfg` or an SBNN network.

    "timm:NAME" downloads one of timm's pretrained models, with its preprocessing and labels.
    "zoo:NAME" is one of the trained models in this package.

    `input_shape=(C, H, W)` replaces the size of ONNX, timm or a cfg, and `(H, W, C)` that of
    TFLite. For ONNX it may also map inputs' names to their shapes.
    `pad_value` is what a cfg's `xnor=1` layers pad with: -1 as
    Darknet's inference does (the default), or 0 as its training does. `zero_sign`, +1 or -1, is
    what ONNX's `Sign` gives for 0, so that one bit holds it. `progress(done, total)` is called with
    counts of bytes while `weights` is read.
    """
    name, weights = os.fspath(source), None if weights is None else Path(weights)
    shape = by_name = None
    if isinstance(input_shape, Mapping):
        by_name = {x: integers(own, f"input_shape[{x!r}]") for x, own in input_shape.items()}
    elif input_shape is not None:
        shape = integers(input_shape, "input_shape")
    options = Options(weights, shape, pad_value, zero_sign, progress, by_name)
    with reporting_memory(f"load {name}"):
        if _is_named(name, _TIMM):
            network = _timm_network(name, options)
        elif _is_named(name, _ZOO):
            network = _zoo_network(name, options)
        elif is_onnx(Path(name)) or is_tflite(Path(name)):
            settings = replace(options, progress=None)
            network = cached_import(Path(name), settings, lambda: _import(name, options))
        else:
            network = read_model(name, options)
        # `replace` checks the whole network again, so it is left out where it would change nothing.
        return Model(network if network.from_file else replace(network, from_file=True))


def _import(name: str, options: Options) -> Network:
    """ONNX and TFLite are imported as floats, in which their low-bit layers are then found."""
    network = read_model(name, options)
    if is_tflite(Path(name)):
        from popcnn.transforms.fixed_point import to_fixed_point

        with naming(name):
            network = replace(network, graph=to_fixed_point(network.graph))
    return recognized(network, name, options.zero_sign)


def trained_models() -> dict[str, Path]:
    """The files in this package, by the names that `load` takes."""
    files = sorted(Path(__file__).with_name("trained").glob("*.popcnn"))
    return {_ZOO + file.stem: file for file in files}


def _is_named(source: str, prefix: str) -> bool:
    return source.lower().startswith(prefix) and not os.path.isfile(source)  # noqa: PTH113


def _zoo_network(source: str, options: Options) -> Network:
    require_suited_options(source, options)
    files = trained_models()
    if source.lower() not in files:
        raise errors.ModelError(f"there is no {source}. The trained models are {', '.join(files)}")
    return read_model(str(files[source.lower()]), options)


def _timm_network(source: str, options: Options) -> Network:
    """From the cache if it is there, which needs neither PyTorch nor the network."""
    require_suited_options(source, options)
    for package in ("timm", "torch", "onnxscript"):
        errors.require_extra("timm", package, source)
    name, shape = source[len(_TIMM) :], options.input_shape
    key = cache.versioned_key(_TIMM, name, shape, installation_of("timm"))
    if key and (entry := cache.read_data(key)):
        _, (content,) = entry
        return network_from_bytes(bytes(content))

    from popcnn.nn.timm_models import import_timm_model

    warnings = errors.model_warnings
    with naming(source):
        network = import_timm_model(name, shape)
    if key and errors.model_warnings == warnings:  # every load must repeat a warning
        cache.write_data(key, None, [network_bytes(network)])
    return network
