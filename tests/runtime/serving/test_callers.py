"""Many threads and one engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.serving import serve
from popcnn.backends.cpu.backend import CpuBackend
from tests.support.served import served_case, services


@pytest.mark.parametrize("threads", [1, 3])
def test_engines_classifiers_and_detectors_serve_many_callers(threads, always_shared):
    with ThreadPoolExecutor(8) as pool:
        for call in [pool.submit(service) for service in services("cpu", threads) * 60]:
            call.result()


@pytest.mark.parametrize("threads", [1, 2])
def test_results_stay_exact_and_memory_flat(threads, always_shared):
    case = served_case()
    pixels = case.pixels(64)
    expected = case.model.compile("reference")(pixels)
    laps = serve(case.model.compile("cpu", threads), pixels, expected, callers=8, calls=12_000)
    assert [lap.wrong for lap in laps] == [0] * 10
    assert laps[-1].resident_bytes < laps[2].resident_bytes + 2**20


def test_callers_that_arrive_together_share_one_compile(monkeypatch):
    case, graphs, together = served_case(), [], threading.Barrier(4)
    engine, compile_graph = case.model.compile("cpu", 1), CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *a: graphs.append(a) or compile_graph(*a))

    def call_with_floats(_):
        together.wait()
        return engine(*case.floats(3))

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(call_with_floats, range(4)):
            np.testing.assert_array_equal(result, engine(case.pixels(3)))
    assert len(graphs) == 1
