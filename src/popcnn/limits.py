"""How much a file may ask for. `docs/limits.md` lists these, and a test holds it to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from popcnn.errors import ModelError, OutOfMemoryError, PopcnnError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    remedy: str
    per_byte: int = 0  # that each byte of the file adds to `most`

    def require(
        self, count: float, subject: str = "it", error: type[PopcnnError] = ModelError
    ) -> None:
        if count > self.most:
            raise error(f"{subject} is past the limit of {self.most:,} {self.unit}. {self.remedy}")

    def for_file(self, size: int) -> Limit:
        return Limit(self.most + self.per_byte * size, self.unit, self.remedy)


@dataclass
class Tally:
    """A running total, for a limit on many things together."""

    limit: Limit
    total: float = 0

    def add(self, count: float, subject: str = "with it, the model") -> None:
        self.total += count
        self.limit.require(self.total, subject)


@contextlib.contextmanager
def reporting_memory(task: str, remedy: str = "Use a smaller model or input") -> Iterator[None]:
    """What lies within the limits may still be too much for this machine."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"there is not enough memory to {task}. {remedy}") from None


_SHRINK = "Use a smaller input, or fewer channels"
_SPLIT = "Split the network into several models"
_PAD_LESS = "Use less padding, or a smaller window"
_FEWER_COPIES = "Use fewer concatenations, slices and outputs"
_WRONG_FILE = "Is it the right file?"
_FOLD = "Export the model with its constants folded"

# Kernels index within one image in 32 bits.
TENSOR_VALUES = Limit(2**28, "values", _SHRINK)
LIVE_VALUES = Limit(2**31, "values held at once", _SHRINK)
IMAGE_STEPS = Limit(2**43, "steps for one image", "Use a smaller input, or smaller windows")
# Sums of this many signs, or fewer, are exact in float32.
SUM_TERMS = Limit(2**24, "terms", "Use a smaller window, or pool before the layer")
POSITIONS = Limit(2**24, "values that run-time indices can name", _SHRINK)  # they are float32
OPERATIONS = Limit(20_000, "operations", _SPLIT)
PORTS = Limit(20_000, "inputs and outputs", _SPLIT)
BORDER_TABLE = Limit(2**23, "border sums", _PAD_LESS)
BORDER_TABLES = Limit(2**26, "border sums in all layers", _PAD_LESS)
JOINED_TENSORS = Limit(1_024, "tensors joined", _FEWER_COPIES)
STAGE_STORES = Limit(256, "places to store a stage's results", _FEWER_COPIES)
PLAN_STORES = Limit(2**15, "places to store results", _FEWER_COPIES)
DECLARED_AXES = Limit(64, "axes", "Export the model again")

CFG_LAYERS = Limit(2_000, "layers", _SPLIT)
CFG_CHANNELS = Limit(2**24, "channels in all layers", "Use fewer channels")
TOML_LAYERS = Limit(1_000, "layers", _SPLIT)
TOML_DOTS = Limit(5_000, "dots", _WRONG_FILE)
TEXT_LENGTH = Limit(2**22, "characters", _WRONG_FILE)
HEADER_BYTES = Limit(2**25, "bytes", "Use fewer or shorter names and labels")
FILE_WEIGHTS = Limit(2**20, "weights", _WRONG_FILE, per_byte=16)
NESTING = Limit(24, "levels of nesting", _WRONG_FILE)
UNPACKED_BYTES = Limit(2**26, "bytes unpacked", "Unpack it, or save it uncompressed", per_byte=100)

ONNX_BYTES = Limit(2**31 - 1, "bytes", "Save its weights as external data, in smaller tensors")
ONNX_NODES = Limit(200_000, "nodes", _SPLIT)
RECURRENT_STEPS = Limit(512, "steps in a recurrent layer", "Use a shorter sequence")
ONNX_TABLE = Limit(2**24, "positions", "Use a smaller input or window")
ONNX_CONSTANTS = Limit(2**30, "bytes of constants", _FOLD, per_byte=32)
ONNX_FOLDING = Limit(2**35, "steps to compute constants", _FOLD, per_byte=2**10)

TFLITE_BYTES = Limit(2**31 - 1, "bytes", _SPLIT)
TFLITE_CONTENT = Limit(2**24, "bytes of tensors, names and options", _WRONG_FILE, per_byte=4)

IMAGE_PIXELS = Limit(178_956_970, "pixels", "Scale it down, or cut it into tiles")  # as Pillow's
