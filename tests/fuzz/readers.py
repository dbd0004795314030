"""For each reader: its seeds, its mutation, and how a sample reaches it.

A sample is a file's bytes. One of weights has its architecture in front, up to a NUL byte.
"""

import contextlib
import functools
import random
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import popcnn
from benchmarks.darknet import SeededWeights
from popcnn.formats.darknet import build_network
from popcnn.formats.darknet.cfg import LAYERS, SYNONYMS, read_cfg
from popcnn.formats.darknet.layers import ACTIVATIONS
from popcnn.formats.sbnn.architecture import read_architecture
from popcnn.training.checkpoint import Checkpoint
from tests.fuzz import seeds
from tests.fuzz.exercise import exercise, fingerprint
from tests.fuzz.flatbuffer import mutate_flatbuffer
from tests.fuzz.sealed import mutate_sealed
from tests.fuzz.text import mutate_floats, mutate_text

# An architecture that needs more weights meets a file that is too short.
_MOST_WEIGHTS = 2**18


class _FewWeights(SeededWeights):
    def take(self, section, counts):
        if sum(counts.values()) + sum(map(len, self.written)) // 4 > _MOST_WEIGHTS:
            raise popcnn.ModelError("too many")
        return super().take(section, counts)


def _darknet_weights(cfg):
    weights = _FewWeights(seed=0)
    with contextlib.suppress(popcnn.ModelError):
        build_network(*read_cfg(cfg), weights)
    return b"".join(weights.written)


def _flat_text(toml):
    count = 0
    with contextlib.suppress(popcnn.ModelError):
        layers = read_architecture(toml).layers
        count = sum((x.fan_in + len(x.vectors)) * x.channels for x in layers)
    words = np.array([b"1\n", b"-1 ", b"0.5,", b"-2e0 ", b"0.0\n"])
    return b"".join(np.random.default_rng(0).choice(words, min(count, _MOST_WEIGHTS)))


def _written(path, content):
    path.write_bytes(content)
    return path


@dataclass(frozen=True)
class Reader:
    suffix: str
    seeds: Callable  # ()
    mutate: Callable  # (sample, donor, draw): None leaves it to a change of bytes
    weights_for: Callable | None = None  # (path of the architecture)
    has_own_weights: bool = False

    def samples(self, folder):
        if not self.has_own_weights:
            return self.seeds()
        path = folder / f"seed{self.suffix}"
        return [x + b"\0" + self.weights_for(_written(path, x)) for x in self.seeds()]

    def mutated(self, sample, donor, seed, change_bytes):
        draw, front = random.Random(seed), b""
        if self.has_own_weights:
            architecture, _, sample = sample.partition(b"\0")
            front, donor = architecture + b"\0", donor.partition(b"\0")[2]
        changed = self.mutate(sample, donor, draw) if draw.random() < 0.75 else None
        return front + (change_bytes(sample) if changed is None else changed)

    def read(self, sample, folder):
        path, weights = folder / f"sample{self.suffix}", None
        if self.has_own_weights:
            sample, _, weights = sample.partition(b"\0")
        path.write_bytes(sample)
        if self.suffix == ".checkpoint":
            return Checkpoint.read(path)
        if weights is None and self.weights_for:
            weights = self.weights_for(path)
        weights = None if weights is None else _written(folder / "weights", weights)
        return popcnn.load(path, weights=weights)


class Trial:
    """Anything that a call raises is a finding."""

    def __init__(self, reader, folder):
        self._reader, self._folder = reader, folder
        self._seen = set()
        self.counts = Counter()

    def __call__(self, sample):
        """Whether the reader accepted it."""
        self.counts["executed"] += 1
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                model = self._reader.read(sample, self._folder)
            except popcnn.ModelError as error:
                assert str(self._folder) in str(error), f"the error names no file: {error}"
                return False
            self.counts["accepted"] += 1
            if isinstance(model, popcnn.Model) and (key := fingerprint(model)) not in self._seen:
                self._seen.add(key)
                with contextlib.suppress(popcnn.ModelError):
                    exercise(model, self.counts)
        return True


def _by_lines(lines):
    words = [line.encode() for line in lines]
    return lambda sample, donor, draw: mutate_text(sample, donor, words, draw)


_CFG_LINES = [
    *(f"[{kind}]" for kind in (*LAYERS, *SYNONYMS)),
    *(f"{key}={n}" for keys in LAYERS.values() for key in keys.read.split() for n in (1, 2, 3)),
    *(f"activation={name}" for name in ACTIVATIONS),
    *("layers=-1,-1", "layers=-2,0,-1", "from=-2,-1", "# a", "; a", "=", "tree=a"),
]
_TOML_LINES = [
    *sorted({line for text in seeds.tomls() for line in text.decode().split()}),
    *(
        "stride=3",
        "pool=5",
        "scale=0.25",
        "shortcut_pool=true",
        'interpolation="half_pixel"',
        "mean=[[1]]",
        "scale={a=1}",
        "[layer]",
    ),
    *("bgr=[1,2]", "mean=1979-05-27", "labels=[1,2]", "input=[7]", "a.b=1", 'resize="""a"""'),
]
_FLAT_LINES = ["1", "-1 -1", '"1";"2"', "1\r", "\ufeff", "#", "nan", "-inf", "", ",,", "-"]

READERS = {
    "model": Reader(".popcnn", functools.cache(seeds.model_files), mutate_sealed),
    "tflite": Reader(".tflite", functools.cache(seeds.tflites), mutate_flatbuffer),
    "cfg": Reader(".cfg", seeds.cfgs, _by_lines(_CFG_LINES), _darknet_weights),
    "weights": Reader(
        ".cfg", seeds.cfgs, lambda x, _, draw: mutate_floats(x, draw), _darknet_weights, True
    ),
    "toml": Reader(".toml", seeds.tomls, _by_lines(_TOML_LINES), _flat_text),
    "flat": Reader(".toml", seeds.tomls, _by_lines(_FLAT_LINES), _flat_text, True),
    "checkpoint": Reader(".checkpoint", seeds.checkpoints, mutate_sealed),
}
