"""Mutates what lies inside a model file or a checkpoint, and seals it again with its checksum."""

import contextlib
import copy
import json
import math

import numpy as np
import safetensors.numpy

from popcnn.graph import file
from popcnn.graph.file import MALFORMED
from popcnn.graph.operations import OPERATIONS
from popcnn.graph.operations.elementwise import ACTIVATIONS, ARITHMETIC
from popcnn.graph.preprocessing import INTERPOLATIONS, RESIZES
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.training import checkpoint
from tests.fuzz.values import FLOATS, near

_OPERATIONS = {operation.__name__: operation for operation in OPERATIONS}
_VOCABULARIES = [
    list(words)
    for words in (
        _OPERATIONS,
        ACTIVATIONS,
        ARITHMETIC,
        RESIZES,
        INTERPOLATIONS,
        ["softmax", "linear"],
    )
]
_MISFITS = [None, True, "", "0", "\ud800", [], {}, [[]], -1, 0.5, 10**30, 10**400, math.nan]
_PER_CHANNEL = ("levels", "scale", "bias", "mean", "slopes", "values", "factors", "biases")
_MOST_REFITTED = 2**16


def unseal(content):
    """The metadata's key, its JSON, and the tensors."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    ((key, text),) = header["__metadata__"].items()
    arrays = safetensors.numpy.load(content)
    return key, json.loads(text), {name: arrays[name].copy() for name in sorted(arrays)}


def seal(key, document, arrays):
    if "network" in document:
        document["crc32"] = file._checksum(document["network"], arrays)
    else:
        content = {k: v for k, v in document.items() if k not in ("version", "crc32")}
        document["crc32"] = checkpoint._checksum(content, arrays)
    return safetensors.numpy.save(arrays, {key: json.dumps(document)})


def mutate_sealed(content, donor, draw):
    """None if `content` is past unsealing."""
    try:
        key, document, arrays = unseal(content)
    except (*MALFORMED, RecursionError, safetensors.SafetensorError):
        return None
    for _ in range(draw.choice([1, 1, 2, 3])):
        with contextlib.suppress(*MALFORMED):  # an earlier change may have broken the structure
            change = draw.choices(*zip(*_CHANGES.items(), strict=True))[0]
            change(document, arrays, donor, draw)
    if draw.random() < 0.9:
        with contextlib.suppress(*MALFORMED):
            _refit(document["network"], arrays)
    return seal(key, document, arrays) if isinstance(document, dict) else None


def _places(value):
    """Each list or dictionary, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _change_number(document, arrays, donor, draw):
    places = [(x, key) for x, key in _places(document) if isinstance(x[key], int | float)]
    parent, key = draw.choice([place for place in places if place[1] not in ("crc32", "version")])
    if isinstance(old := parent[key], bool):
        parent[key] = not old
    elif isinstance(old, float):
        parent[key] = draw.choice(FLOATS)
    elif isinstance(parent, list) and draw.random() < 0.3:
        parent[:] = [near(old, draw)] * len(parent)
    else:
        parent[key] = near(old, draw)


def _change_word(document, arrays, donor, draw):
    choices = [
        (x, key, words)
        for x, key in _places(document)
        for words in _VOCABULARIES
        if x[key] in words
    ]
    parent, key, words = draw.choice(choices)
    parent[key] = draw.choice(words)


def _break_structure(document, arrays, donor, draw):
    places = list(_places(document))
    (parent, key), (other, other_key) = draw.choices(places, k=2)
    if (way := draw.random()) < 0.25:
        del parent[key]
    elif way < 0.5 and isinstance(parent, list):
        parent.append(copy.deepcopy(parent[key]))
    else:
        parent[key] = copy.deepcopy(draw.choice([other[other_key], draw.choice(_MISFITS)]))


def _change_array(document, arrays, donor, draw):
    array = arrays[key := draw.choice(list(arrays))]
    if (way := draw.random()) < 0.1:
        dtype = draw.choice(["f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"])
        arrays[key] = np.ones(array.shape, dtype)
    elif way < 0.3:
        shape = [min(abs(near(n, draw)), 200) if draw.random() < 0.5 else n for n in array.shape]
        arrays[key] = _resized(array, draw.choice([shape, shape, shape[1:], [*shape, 1]]))
    else:
        if array.dtype.kind == "f":
            value = np.array(draw.choice(FLOATS))
        else:
            value = np.array(near(int(array.flat[0]), draw) % 2**64, np.uint64)
        step = draw.choice([1, 2, 7, array.size])
        with np.errstate(all="ignore"):
            array.reshape(-1)[draw.randrange(step) :: step] = value.astype(array.dtype)


def _names(network, stop=None):
    return [entry["name"] for entry in network["inputs"] + network["nodes"][:stop]]


def _rewire(document, arrays, donor, draw):
    network = document["network"]
    index = draw.randrange(len(network["nodes"]))
    operands = network["nodes"][index]["operands"]
    operands[draw.randrange(len(operands))] = draw.choice(_names(network, index))


def _add_output(document, arrays, donor, draw):
    network = document["network"]
    network["outputs"].append(draw.choice(network["nodes"])["name"])


def _graft(document, arrays, donor, draw):
    """Puts a few of the donor's layers behind a layer, whose readers may then read them."""
    _, other, other_arrays = unseal(donor)
    network, nodes = document["network"], other["network"]["nodes"]
    at = draw.choice([len(network["nodes"]), draw.randint(0, len(network["nodes"]))])
    names, grafts = _names(network, at), nodes[draw.randrange(len(nodes)) :][: draw.randint(1, 3)]
    stock = last = names[-1]
    for node in grafts:
        for parent, key in _places(node["fields"]):
            if isinstance(parent[key], str) and parent[key] in other_arrays:
                array, parent[key] = other_arrays[parent[key]], f"a{draw.getrandbits(24)}"
                arrays[parent[key]] = array
        others = [draw.choice([last, *names[-3:]]) for _ in node["operands"][1:]]
        node["operands"], node["name"] = [last, *others], f"n{draw.getrandbits(24)}"
        last = node["name"]
    if draw.random() < 0.7:
        for readers in (*(node["operands"] for node in network["nodes"][at:]), network["outputs"]):
            readers[:] = [last if name == stock else name for name in readers]
    else:
        network["outputs"].append(last)
    network["nodes"][at:at] = grafts


def _refit(network, arrays):
    """Gives each layer's arrays the shapes that it now needs, as far as the layers are sound."""
    types = {x["name"]: TensorType(FLOAT32, tuple(x["shape"])) for x in network["inputs"]}
    for node in network["nodes"]:
        fields, operands = node["fields"], [types[name] for name in node["operands"]]
        channels = operands[0].channels
        if "weights" in fields and "positions" not in fields:
            channels = _refit_filters(fields, arrays, operands[0])
        for key in (fields[name] for name in _PER_CHANNEL if name in fields):
            arrays[key] = _resized(arrays[key], [channels])
        operation = file._decode(_OPERATIONS[node["operation"]], fields, dict(arrays))
        types[node["name"]] = operation.infer(operands)


def _refit_filters(fields, arrays, source):
    weights, window = fields["weights"], fields.get("window")
    count = weights["shape"][0] if isinstance(weights, dict) else len(arrays[weights])
    taps = window["size"] if window else source.extent
    shape = [count, *taps, source.channels // fields.get("groups", 1)]
    if not all(type(length) is int for length in shape):
        raise TypeError(shape)
    if isinstance(weights, dict):
        weights["shape"], weights, shape = shape, weights["packed"], [-(-math.prod(shape) // 8)]
    arrays[weights] = _resized(arrays[weights], shape)
    return count


def _resized(array, shape):
    if math.prod(shape) > _MOST_REFITTED:
        raise ValueError(shape)
    return np.resize(array, shape)


_CHANGES = {
    _change_number: 10,
    _graft: 6,
    _change_array: 5,
    _break_structure: 3,
    _change_word: 2,
    _rewire: 2,
    _add_output: 2,
}
