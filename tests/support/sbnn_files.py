"""Writes SBNN's two files."""

import dataclasses
import json

import numpy as np


def write_toml(path, architecture):
    lines = [f"input = {list(architecture.input_shape)}"]
    for options in architecture.options:
        lines += ["", "[[layer]]", f'type = "{type(options).__name__.lower()}"']
        values = dataclasses.asdict(options).items()
        lines += [f"{key} = {json.dumps(value)}" for key, value in values if value is not None]
    path.write_text("\n".join(lines) + "\n")
    return path


def write_flat_text(path, arrays):
    """int8 arrays are +-1 weights."""
    with path.open("wb") as file:
        for array in arrays:
            if array.dtype != np.int8:
                np.savetxt(file, array.reshape(1, -1), "%.9g")
                continue
            for part in np.array_split(array.reshape(-1), array.size // 2**20 + 1):
                text = np.full((len(part), 3), list(b" 1 "), np.uint8)
                text[:, 0] += (part < 0) * np.uint8(ord("-") - ord(" "))
                text[-1, -1] = ord("\n")
                file.write(text.data)
    return path


def write_weights(path, network):
    """The weight file of a `SeededNetwork`."""
    return write_flat_text(path, (x for a in network.arrays for x in (a.rows, *a.vectors.values())))
