"""A run's state in a file: safetensors, with its settings as JSON. It holds no code."""

from __future__ import annotations

import json
import reprlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from popcnn.errors import ModelError
from popcnn.files import write_atomically
from popcnn.graph.tensor import Array

FORMAT_VERSION = 1
_METADATA_KEY = "popcnn.checkpoint"
_START_AGAIN = "To start again, delete it or choose another --out"


@dataclass(frozen=True)
class Checkpoint:
    settings: Mapping[str, Any]  # what a run must share to continue from it
    step: int
    steps: int  # that its run was to take
    arrays: Mapping[str, Array]

    def write(self, path: Path) -> None:
        content = {"settings": self.settings, "step": self.step, "steps": self.steps}
        document = {"version": FORMAT_VERSION, "crc32": self._checksum(), **content}
        file = safetensors.numpy.save(dict(self.arrays), {_METADATA_KEY: json.dumps(document)})
        try:
            write_atomically(path, file)
        except OSError as error:
            raise ModelError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        if not path.is_file():
            raise ModelError(f"there is no checkpoint {path}. To start a run, leave out --resume")
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                document = json.loads(file.metadata()[_METADATA_KEY])
                version = document["version"]
                arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if version == FORMAT_VERSION:
                found = cls(dict(document["settings"]), document["step"], document["steps"], arrays)
                if found._checksum() != document["crc32"]:
                    raise ValueError("its checksum does not match")
                return found
        except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise ModelError(
                f"{path} is damaged, or is not a checkpoint ({error}). {_START_AGAIN}"
            ) from None
        raise ModelError(
            f"{path} has format version {version!r}, and this popcnn reads version "
            f"{FORMAT_VERSION}. Upgrade popcnn"
        )

    def require_settings(self, settings: Mapping[str, Any], path: Path) -> None:
        for name, value in json.loads(json.dumps(settings)).items():
            if (saved := self.settings.get(name)) != value:
                raise ModelError(
                    f"{path} is from another {'network' if name == 'net' else 'run'}: its "
                    f"{name.replace('_', ' ')} is {reprlib.repr(saved)}, not "
                    f"{reprlib.repr(value)}. Resume with its flags and data. {_START_AGAIN}"
                )

    def _checksum(self) -> int:
        checksum = zlib.crc32(json.dumps([self.settings, self.step, self.steps]).encode())
        for key in sorted(self.arrays):
            checksum = zlib.crc32(self.arrays[key].data, zlib.crc32(key.encode(), checksum))
        return checksum


def require_no_unfinished_run(path: Path) -> None:
    """A new run must not overwrite one that was interrupted."""
    if path.exists() and (found := Checkpoint.read(path)).step < found.steps:
        raise ModelError(
            f"{path} holds a run that stopped at step {found.step:,} of {found.steps:,}. "
            f"Add --resume to continue it. {_START_AGAIN}"
        )
