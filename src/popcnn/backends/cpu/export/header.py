"""The C header of an export. Users' text enters it only as escaped strings, never in a comment."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.errors import InputError
from popcnn.graph.interface import Port
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import Preprocessing
from popcnn.transforms.byte_ports import has_byte_ports

_WIDTH = 100

_BARS = "Scale it to fit inside that size, keeping its proportions"
_RESIZES = {
    "stretch": "Stretch it to that size",
    "crop": "Scale it to cover that size, keeping its proportions, and keep the centre",
    "darknet_crop": "Scale its shorter side to that width, and keep the centre",
    "letterbox": f"{_BARS}, and centre it between bars",
    "rounded_letterbox": f"{_BARS}, and centre it between bars",
    "corner_letterbox": f"{_BARS}, and put bars to its right and below it",
}
_INTERPOLATIONS = {
    "antialiased": "bilinear with antialiasing, as Pillow's BILINEAR",
    "bicubic": "bicubic with antialiasing, as Pillow's BICUBIC",
    "half_pixel": "bilinear without antialiasing, as OpenCV's INTER_LINEAR",
    "align_corners": "bilinear without antialiasing, with the corner pixels aligned",
    "asymmetric": "bilinear without antialiasing, with the top left pixels aligned",
}


class Parameter(NamedTuple):
    """An input or an output."""

    parameter: str
    macro: str
    layer: str
    dtype: str
    shape: tuple[int, ...]  # in memory
    port: Port | None  # as the source model declares it. Pixels have none

    @property
    def type(self) -> str:
        return "float" if self.dtype == "float32" else f"{self.dtype}_t"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def identifier(stem: str) -> str:
    """What the names in a header start with, given the name of its file."""
    name = "_".join(re.findall("[A-Za-z0-9]+", stem))
    if not name:
        raise InputError(
            f"an export's functions are named after its file, and {stem!r} has no ASCII letter or "
            f"digit. Use a name such as net.o"
        )
    return f"net_{name}" if name[0].isdigit() else name


def write_header(
    network: Network, name: str, needs: str, workspace_bytes: int, stack_bytes: int | None
) -> str:
    prefix, (inputs, outputs) = name.upper(), parameters_of(network)
    parameters = [f"const {x.type} *{x.parameter}" for x in inputs]
    results = [f"{x.type} *{x.parameter}" for x in outputs]
    paragraphs = [
        _comment(f"A model that popcnn exported. Link its object file, which is for {needs}."),
        f"#ifndef POPCNN_{prefix}_H\n#define POPCNN_{prefix}_H",
        "#include <stdint.h>",
        _comment(
            "The memory that a call works in. It may hold anything before the call. Calls that "
            "have their own workspaces may run at once."
        )
        + "\n"
        + _defines(prefix, WORKSPACE_BYTES=workspace_bytes, WORKSPACE_ALIGNMENT=ALIGNMENT),
        *_stack(prefix, stack_bytes),
        *_pixels(network, prefix),
        _comment(
            "Each array is dense, with the last axis of its SHAPE changing fastest. SIZE is its "
            "number of values."
        ),
        *(_describe(array, prefix) for array in inputs + outputs),
        *_labels(network, prefix),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        _comment("Runs the model once. The arrays and the workspace must not overlap.")
        + f"\nvoid {name}_run({', '.join(parameters + results)}, void *workspace);",
        *_detection(network, name, parameters),
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(paragraphs)


def parameters_of(network: Network) -> tuple[list[Parameter], list[Parameter]]:
    """The inputs, and the outputs."""
    graph, interface, has_bytes = network.graph, network.declared_interface, has_byte_ports(network)

    def each(stem: str, names: Sequence[str], ports: Sequence[Port]) -> list[Parameter]:
        arrays = []
        for number, (name, port) in enumerate(zip(names, ports, strict=True)):
            parameter = f"{stem}{number}" if len(names) > 1 else stem
            shape = port.shape[interface.has_batch and port.shape[:1] == (1,) :]
            dtype = port.dtype if has_bytes and port.scale else graph.types[name].format.dtype.name
            arrays.append(Parameter(parameter, parameter.upper(), name, dtype, shape, port))
        return arrays

    inputs = each("input", list(graph.inputs), interface.inputs)
    if network.pixel_graph:
        (pixels,) = network.pixel_graph.inputs.values()
        shape = (*pixels.extent, pixels.channels)
        inputs = [inputs[0]._replace(parameter="pixels", dtype="uint8", shape=shape, port=None)]
    return inputs, each("output", graph.outputs, interface.outputs)


def _describe(array: Parameter, prefix: str) -> str:
    shape = "{" + ", ".join(map(str, array.shape or (1,))) + "}"
    stem = f"{prefix}_{array.macro}"
    sizes = _defines(stem, NAME=_string(array.layer), SHAPE=shape, SIZE=array.size)
    if (port := array.port) is None or (port.dtype == array.dtype and not port.scale):
        return sizes
    if port.dtype == array.dtype:
        grid = _defines(stem, SCALE=f"{port.scale:.8e}f", ZERO_POINT=f"({port.zero})")
        return f"{_comment('A value q stands for (q - ZERO_POINT) * SCALE.')}\n{sizes}\n{grid}"
    meaning = f"(q - {port.zero}) * {port.scale:.9g}" if port.scale else "q"
    note = f"Where the source model has the {port.dtype} q, this has the {array.type} {meaning}."
    return f"{_comment(note)}\n{sizes}"


def _stack(prefix: str, size: int | None) -> Iterator[str]:
    if size is not None:
        yield _comment("The most stack a call uses.") + "\n" + _defines(prefix, STACK_BYTES=size)


def _pixels(network: Network, prefix: str) -> Iterator[str]:
    if (settings := network.preprocessing) is None:
        yield _comment(
            "The model has no preprocessing, so scale and order its input as in training. The "
            "SHAPE shows whether an image has its channels first or last."
        )
        return
    (source,) = network.graph.inputs.values()
    (height, width), channels = source.extent, source.channels
    colours = {1: "one grey byte", 3: "three bytes: red, green, blue"}
    text = (
        f"The input is an image {width} wide and {height} high, row by row from the top left. A "
        f"pixel is {colours.get(channels, f'{channels} bytes')}. The model normalises them itself"
        f"{', and puts blue first itself' * settings.bgr}. {_fitting(settings)}"
    )
    sizes = _defines(f"{prefix}_INPUT", HEIGHT=height, WIDTH=width, CHANNELS=channels)
    yield f"{_comment(text)}\n{sizes}"


def _fitting(settings: Preprocessing) -> str:
    if settings.resize is None:
        return "It does not say how to fit an image of another size."
    how = _RESIZES[settings.resize]
    if "bars" in how:
        how += f" of the value {settings.fill:g}"
    subject = "an image of another size"
    if fraction := settings.crop_fraction:
        subject = "every image, even one of that size"
        how = how.replace("that size", f"that size divided by {fraction:g}")
        how += ", and keep the centre" * (settings.resize == "stretch")
    return (
        f"You must fit {subject}. {how}. The filter is {_INTERPOLATIONS[settings.interpolation]}."
    )


def _labels(network: Network, prefix: str) -> Iterator[str]:
    if network.labels:
        lines = "".join(f"    {_string(label)}, \\\n" for label in network.labels)
        usage = _comment(f"In UTF-8. Use it as: const char *const labels[] = {prefix}_LABELS;")
        yield f"{usage}\n" + _defines(
            prefix, CLASSES=len(network.labels), LABELS=f"{{ \\\n{lines}}}"
        )


def _detection(network: Network, name: str, inputs: Sequence[str]) -> Iterator[str]:
    if not network.heads:
        return
    yield (
        f"typedef struct {name}_box {{\n"
        f"    float x0, y0, x1, y1; /* in pixels of the input, from its top left corner */\n"
        f"    float score;\n"
        f"    int32_t class_id;\n"
        f"}} {name}_box;"
    )
    defaults = {"THRESHOLD": "0.25f", "IOU": f"{network.rules.iou!r}f"}
    yield f"{_comment('The usual values for this model.')}\n{_defines(name.upper(), **defaults)}"
    head = f"int32_t {name}_detect("
    yield (
        _comment(
            "Runs the model, writes up to `capacity` boxes, best first, and returns their number. "
            "A box counts if its score is above `threshold`, unless a better box overlaps it by "
            "more than `iou`. Both are from 0 to 1."
        )
        + f"\n{head}{', '.join(inputs)}, float threshold, float iou,"
        + f"\n{' ' * len(head)}{name}_box *boxes, int32_t capacity, void *workspace);"
    )


def _defines(prefix: str, **values: object) -> str:
    return "\n".join(f"#define {prefix}_{name} {value}" for name, value in values.items())


def _comment(text: str) -> str:
    return textwrap.fill(f"/* {text}", _WIDTH - 3, subsequent_indent="   ") + " */"


def _string(text: str) -> str:
    """Octal escapes end after three digits, unlike hexadecimal ones. `?` can begin a trigraph."""
    characters = map(chr, text.encode(errors="replace"))
    escaped = (c if " " <= c <= "~" and c not in '"\\?' else f"\\{ord(c):03o}" for c in characters)
    return f'"{"".join(escaped)}"'
