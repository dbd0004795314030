"""Workers from `fork` and from `spawn`."""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from popcnn.backends.cpu.codegen import compiler
from popcnn.backends.cpu.runtime.loader import LLVM_LOCK
from tests.support import HAND_MADE
from tests.support.processes import in_fresh_process, start_child, status_of
from tests.support.served import call_all, served_case, services

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and affinity")


def test_spawned_workers_take_engines_classifiers_and_detectors():
    in_fresh_process(call_all, services())


def compile_and_call():
    case = served_case()
    engine = case.model.compile("cpu", 2)
    np.testing.assert_array_equal(engine(*case.floats(9)), engine(case.pixels(9)))


# A script, since the tests' own modules import the compiler.
FORK_IN_THE_FIRST_COMPILE = """
import os, signal, sys, threading, time
import popcnn

b = popcnn.Builder()
model = b.build(b.relu(b.input((2,))))
assert "llvmlite" not in sys.modules
threading.Thread(target=model.compile, args=["cpu"]).start()
signal.alarm(60)
while "llvmlite" not in sys.modules:
    time.sleep(0.001)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
signal.alarm(60)
assert model.compile("cpu")([[-1.0, 2.0]]).tolist() == [[0, 2]]
"""


def test_a_fork_while_another_thread_imports_the_compiler():
    subprocess.run([sys.executable, "-c", FORK_IN_THE_FIRST_COMPILE], check=True)


def fork_in_a_busy_server():
    all_services, done = services("cpu", 2), threading.Event()

    def repeat(work):
        while not done.wait(0.001):
            work()

    def hold_llvm():  # as dropping an engine does
        with LLVM_LOCK:
            time.sleep(0.001)

    with ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        busy = [pool.submit(repeat, work) for work in (*all_services, hold_llvm)]
        statuses = [status_of(start_child(lambda: call_all(all_services))) for _ in range(8)]
        for _ in range(2):
            busy.append(pool.submit(compile_and_call))
            time.sleep(0.01)
            statuses.append(status_of(start_child(compile_and_call)))
    for work in busy:
        work.result()
    return statuses


def test_forks_while_other_threads_call_and_compile():
    assert in_fresh_process(fork_in_a_busy_server) == [0] * 10


def fork_onto_one_core():
    def check():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        np.testing.assert_array_equal(engine(case.pixels(64)), expected)
        assert threading.active_count() == 1

    case = served_case()
    engine = case.model.compile("cpu", 2)
    expected = engine(case.pixels(64))
    return status_of(start_child(check))


def test_a_child_starts_no_more_workers_than_it_has_cores():
    assert in_fresh_process(fork_onto_one_core) == 0


def fill_the_cache_together():
    def check():
        together.wait()
        np.testing.assert_array_equal(model.compile("cpu", 1)(pixels), expected)

    case, together = HAND_MADE["dense_on_pixels"](), multiprocessing.get_context("fork").Barrier(4)
    model, pixels = pickle.loads(pickle.dumps(case.model)), case.pixels(3)  # as from a file
    expected = model.compile("reference")(pixels)
    statuses = list(map(status_of, [start_child(check) for _ in range(4)]))
    compiler.object_code = None  # all that it needs is in the cache
    case.model.compile("cpu", 1)
    compiler.make_plan = None
    np.testing.assert_array_equal(model.compile("cpu", 1)(pixels), expected)
    return statuses


def test_several_processes_fill_one_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POPCNN_CACHE", str(tmp_path / "new"))
    assert in_fresh_process(fill_the_cache_together) == [0] * 4
    assert {path.suffix for path in (tmp_path / "new").iterdir()} == {".bin", ".data"}
