"""A long run of the fuzzer keeps nothing of the models that it has tried."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest

from popcnn.backends.cpu.ir import Function
from popcnn.backends.cpu.runtime.loader import Library
from popcnn.graph.graph import Graph
from tests.fuzz.readers import READERS, Trial

COMPARE = """
import tracemalloc
import numpy as np
from tests.fuzz.guided import instrumenting
with instrumenting():
    from popcnn.graph.operations import Leaky
assert "__ATHERIS_INSTRUMENTED__" in Leaky.evaluate.__code__.co_consts
x = np.ones((1, 1, 2**20), np.float32)
tracemalloc.start()
Leaky(np.float32([0.1])).evaluate([x], None)
print(tracemalloc.get_traced_memory()[0])
"""


def test_instrumented_code_frees_what_it_compared():
    pytest.importorskip("atheris")
    kept = subprocess.check_output([sys.executable, "-c", COMPARE], cwd=Path(__file__).parents[2])
    assert int(kept) < 2**16


def test_a_trial_leaves_no_graph_or_code_behind(tmp_path):
    def alive():
        gc.collect()
        return sum(type(x) in (Function, Graph, Library) for x in gc.get_objects())

    trial, (first, *others) = Trial(READERS["model"], tmp_path), READERS["model"].seeds()[-8:]
    trial(first)
    before = alive()
    assert all(map(trial, others))
    assert trial.counts["run"] == 8
    assert alive() <= before
