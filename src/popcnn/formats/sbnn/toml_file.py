"""Reads an architecture from TOML. A key that is misspelt is an error, never a default."""

from __future__ import annotations

import dataclasses
import difflib
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from popcnn import limits
from popcnn.errors import ModelError, naming
from popcnn.formats import read_text
from popcnn.formats.sbnn.architecture import Architecture, Conv, Dense, LayerOptions, Output
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.window import Pair

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LAYER_TYPES: Mapping[str, type[LayerOptions]] = {"conv": Conv, "dense": Dense, "output": Output}


def read_architecture(path: Path) -> Architecture:
    text = read_text(path)
    limits.TOML_DOTS.require(text.count("."), str(path))  # `a.b.c` takes quadratic memory
    try:
        document = tomllib.loads(text)
        _require_64_bits(document)
    except (RecursionError, ValueError) as error:
        raise ModelError(f"{path} is not valid TOML: {error}") from None
    with naming(path):
        return _architecture(document)


def _require_64_bits(value: Any) -> None:
    """TOML's own range. The parser takes integers that Python then refuses to print."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _require_64_bits(item)
    elif isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("it has an integer of more than 64 bits")


def _architecture(document: Mapping[str, Any]) -> Architecture:
    _check_keys(document, ("input", "labels", "preprocess", "layer"), ("input", "layer"))
    shape, tables, labels = document["input"], document["layer"], document.get("labels")
    if not (_is_list(shape, int) and len(shape) in (1, 3) and min(shape) >= 1):
        raise _wrong_value("input", "[channels, height, width]", shape)
    if not _is_list(tables, dict):
        raise ModelError("each layer starts with [[layer]], in double brackets")
    if labels is not None and not _is_list(labels, str, int):
        raise _wrong_value("labels", 'a list of names, such as ["cat", "dog"]', labels)
    return Architecture(
        tuple(shape),
        tuple(_layer(number, table) for number, table in enumerate(tables, 1)),
        None if labels is None else tuple(map(str, labels)),
        _preprocessing(document["preprocess"]) if "preprocess" in document else None,
    )


def _preprocessing(table: Any) -> Preprocessing:
    if not isinstance(table, dict):
        raise _wrong_value("preprocess", "a table that starts with [preprocess]", table)
    with naming("[preprocess]"):
        _check_keys(table, [field.name for field in dataclasses.fields(Preprocessing)], ())
        return Preprocessing.from_arguments(**table)


def _layer(number: int, table: Mapping[str, Any]) -> LayerOptions:
    with naming(f"layer {number}"):
        if "type" not in table:
            _check_keys(table, ["type", *_READERS], ["type"])
        layer_type = _LAYER_TYPES[_choice("type", table["type"], _LAYER_TYPES)]
        fields = dataclasses.fields(layer_type)
        required = [field.name for field in fields if field.default is dataclasses.MISSING]
        _check_keys(table, ["type", *(field.name for field in fields)], required)
        values = {key: _READERS[key](key, table[key]) for key in table if key != "type"}
        return layer_type(**values)


def _check_keys(table: Collection[str], known: Collection[str], required: Collection[str]) -> None:
    for key in table:
        if key in known:
            continue
        if key in ("input", "labels"):
            remedy = "Move it above the first line in brackets"
        elif close := difflib.get_close_matches(key.lower(), known, n=1):
            remedy = f"Did you mean {close[0]!r}?"
        else:
            remedy = f"The keys here are {', '.join(known)}"
        raise ModelError(f"unknown key {reprlib.repr(key)}. {remedy}")
    for key in required:
        if key not in table:
            raise ModelError(f"the key {key!r} is missing")


def _count(key: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise _wrong_value(key, "a whole number, at least 1", value)
    return value


def _pair(key: str, value: Any) -> Pair:
    pair = value if isinstance(value, list) else [value, value]
    if not (_is_list(pair, int) and len(pair) == 2 and min(pair) >= 1):
        raise _wrong_value(key, "a whole number or [vertical, horizontal], at least 1", value)
    return pair[0], pair[1]


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong_value(key, "true or false, without quotes", value)
    return value


def _choice(key: str, value: Any, choices: Collection[str]) -> str:
    if (word := str(value).strip().lower()) not in choices:
        raise _wrong_value(key, " or ".join(f'"{choice}"' for choice in choices), value)
    return word


def _is_list(value: Any, *types: type) -> bool:
    return isinstance(value, list) and all(type(item) in types for item in value)


def _wrong_value(key: str, wanted: str, value: Any) -> ModelError:
    return ModelError(f"{key} must be {wanted}, not {reprlib.repr(value)}")


_READERS: Mapping[str, Callable[[str, Any], Any]] = {
    "channels": _count,
    "kernel": _pair,
    "stride": _pair,
    "padding": lambda key, value: _choice(key, value, ("same", "valid")),
    "pool": _pair,
    "save_shortcut": _flag,
    "add_shortcut": _flag,
    "shortcut_channels": _count,
    "shortcut_pool": _flag,
    "scale_bias": _flag,
}
