"""Changes one field of a TensorFlow Lite model, and keeps the flatbuffer well formed."""

import contextlib

import numpy as np

from tests.fuzz.values import FLOATS, near
from tests.support.tflite_files import packed, unpacked

_LONGEST_SAMPLE = 20_000  # the schema's objects read whatever a damaged length says


def mutate_flatbuffer(sample, donor, draw):
    """None if the sample cannot be unpacked, or the new value does not fit its field."""
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        model = unpacked(sample[:_LONGEST_SAMPLE])
        holder, key = draw.choice(list(_fields(model)))
        holder[key] = _changed(holder[key], list(_fields(unpacked(donor))), key, draw)
        return packed(model)
    return None


def _fields(table):
    for key, value in vars(table).items():
        if value is not None:
            yield vars(table), key
        for inner in value if isinstance(value, list) else [value]:
            if hasattr(inner, "Pack"):
                yield from _fields(inner)


def _changed(value, donated, key, draw):
    others = [holder[key] for holder, name in donated if name == key]
    if others and draw.random() < 0.2:
        return draw.choice(others)
    if isinstance(value, list | np.ndarray):
        items, at = list(value), draw.randrange(len(value))
        if draw.random() < 0.25:
            items[at : at + 1] = [items[at]] * draw.choice([0, 2])
        else:
            items[at] = _changed(items[at], [], key, draw)
        return np.array(items, value.dtype) if isinstance(value, np.ndarray) else items
    if isinstance(value, float | np.floating):
        return draw.choice([*FLOATS, value * 2, value / 1000, value * 1000])
    if isinstance(value, int | np.integer):
        return near(int(value), draw)
    return draw.choice([b"", b"t1", b"\xff;", None]) if isinstance(value, bytes) else None
