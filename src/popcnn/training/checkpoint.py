"""A run's state in a file: safetensors, with its settings as JSON. It holds no code."""

from __future__ import annotations

import json
import operator
import reprlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.numpy

from popcnn.errors import ModelError
from popcnn.files import reporting_failure, write_atomically
from popcnn.graph.file import MALFORMED, read_safetensors
from popcnn.graph.tensor import Array

# Version 1 has no history, and no kind of training, since all training was binary.
FORMAT_VERSION = 2
START_AGAIN = "To start again, use --overwrite, or choose another --out"
_METADATA_KEY = "popcnn.checkpoint"
_OF_THE_NETWORK = ("net", "layer_count", "layer_checksum")


class Epoch(NamedTuple):
    step: int  # how many the run had taken at its end
    loss: float
    accuracy: float | None = None  # None until its test has ended


@dataclass(frozen=True)
class Checkpoint:
    settings: Mapping[str, Any]  # what a run must share to continue from it
    step: int
    steps: int  # of the whole run
    arrays: Mapping[str, Array]
    kind: str = "binary"  # for all training in PyTorch; or integer
    history: tuple[Epoch, ...] = ()

    def write(self, path: Path) -> None:
        content = {name: value for name, value in vars(self).items() if name != "arrays"}
        document = {"version": FORMAT_VERSION, "crc32": _checksum(content, self.arrays), **content}
        file = safetensors.numpy.save(dict(self.arrays), {_METADATA_KEY: json.dumps(document)})
        with reporting_failure(path, ModelError):
            write_atomically(path, file)

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        if not path.is_file():
            raise ModelError(f"there is no checkpoint {path}. To start a run, leave out --resume")
        try:
            metadata, arrays = read_safetensors(path)
            content = dict(json.loads(metadata[_METADATA_KEY]))
            version = content.pop("version")
            if version in range(1, FORMAT_VERSION + 1):
                if content.pop("crc32") != _checksum(content, arrays):
                    raise ValueError("its checksum does not match")
                return cls._decoded(content, arrays)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
        except (*MALFORMED, safetensors.SafetensorError) as error:
            raise ModelError(
                f"{path} is damaged, or is not a checkpoint ({error}). {START_AGAIN}"
            ) from None
        raise ModelError(
            f"{path} has format version {version!r}, and this popcnn reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade popcnn"
        )

    def require_run(self, kind: str, settings: Mapping[str, Any], path: Path) -> None:
        """Refuses a checkpoint of another run. It names the first of `settings` that differs."""
        if self.kind != kind:
            flag = "without" if kind == "integer" else "with"
            raise ModelError(
                f"{path} is from another kind of run. Resume it {flag} --integer. {START_AGAIN}"
            )
        for name, value in json.loads(json.dumps(settings)).items():
            if (saved := self.settings.get(name)) != value:
                raise ModelError(
                    f"{path} is from another {'network' if name in _OF_THE_NETWORK else 'run'}: "
                    f"its {name.replace('_', ' ')} is {reprlib.repr(saved)}, not "
                    f"{reprlib.repr(value)}. Resume with its flags and data. {START_AGAIN}"
                )

    @classmethod
    def _decoded(cls, content: Mapping[str, Any], arrays: Mapping[str, Array]) -> Checkpoint:
        step, steps = operator.index(content["step"]), operator.index(content["steps"])
        if not 0 <= step <= steps:
            raise ValueError(f"it is at step {step:,} of {steps:,}")
        history = tuple(
            Epoch(operator.index(end), float(loss), None if accuracy is None else float(accuracy))
            for end, loss, accuracy in content.get("history", ())
        )
        if any(not 0 < epoch.step <= step for epoch in history):
            raise ValueError(f"its history goes past step {step:,}")
        kind = str(content.get("kind", "binary"))
        return cls(dict(content["settings"]), step, steps, arrays, kind, history)


def require_no_unfinished_run(path: Path) -> None:
    """A new run must not overwrite one that was interrupted."""
    if path.exists() and (found := Checkpoint.read(path)).step < found.steps:
        raise ModelError(
            f"{path} holds a run that stopped at step {found.step:,} of {found.steps:,}. "
            f"Add --resume to continue it. {START_AGAIN}"
        )


def checksum(arrays: Mapping[str, Array], crc: int = 0) -> int:
    for key in sorted(arrays):
        crc = zlib.crc32(arrays[key].data, zlib.crc32(key.encode(), crc))
    return crc


def _checksum(content: Mapping[str, Any], arrays: Mapping[str, Array]) -> int:
    return checksum(arrays, zlib.crc32(json.dumps(list(content.values())).encode()))
