"""The fuzzer's mutations from fixed seeds, without its guidance."""

import json
import random

import pytest

from popcnn.graph.operations import OPERATIONS
from tests.fuzz.readers import READERS, Trial
from tests.fuzz.sealed import unseal

ROUNDS = {"model": 120, "cfg": 150, "toml": 150, "weights": 60, "flat": 100, "checkpoint": 300}
ROUNDS |= {"tflite": 60}


@pytest.mark.parametrize("name", READERS)
def test_mutated_files_are_refused_or_run_right(name, tmp_path):
    reader, draw = READERS[name], random.Random(0)

    def change_bytes(content):
        at = draw.randint(0, len(content))
        return content[:at] + draw.randbytes(draw.randrange(3)) + content[at + draw.randrange(3) :]

    seeds, trial = reader.samples(tmp_path), Trial(reader, tmp_path)
    pool = list(seeds)
    for seed in range(ROUNDS[name]):
        sample = reader.mutated(draw.choice(pool), draw.choice(seeds), seed, change_bytes)
        pool += [sample] * trial(sample)
    assert ROUNDS[name] // 10 < trial.counts["accepted"] < ROUNDS[name]
    assert trial.counts["run"] > 10 or name == "checkpoint"


@pytest.mark.parametrize("name", READERS)
def test_the_seeds_are_sound(name, tmp_path):
    for sample in READERS[name].samples(tmp_path):
        assert READERS[name].read(sample, tmp_path)


def test_the_seeds_hold_every_operation():
    text = json.dumps([unseal(sample)[1] for sample in READERS["model"].seeds()])
    assert [x.__name__ for x in OPERATIONS if f'"operation": "{x.__name__}"' not in text] == []
