"""Threads: every batch size, sleeping, forks and limits."""

import gc
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from popcnn.backends.cpu import memory
from tests.support import HAND_MADE

pytestmark = pytest.mark.usefixtures("always_shared")


@pytest.fixture(scope="module")
def example():
    case = HAND_MADE["mixed_scales_before_sign"]()
    pixels = case.pixels(101)
    return case.model, pixels, case.model.compile("reference")(pixels)


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "popcnn"}


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_batch_size(example, threads, guards):
    model, pixels, expected = example
    engine = model.compile("cpu", threads)
    for batch in (*range(20), 31, 32, 33, 47, 48, 49, 101):
        np.testing.assert_array_equal(engine(pixels[:batch]), expected[:batch])


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs threads' clocks")
def test_idle_workers_sleep_and_are_woken(example):
    model, pixels, expected = example
    before, engine = workers(), model.compile("cpu", 2)
    engine(pixels)
    (worker,) = workers() - before
    clock = time.pthread_getcpuclockid(worker.ident)

    def time_used_once_asleep():
        for _ in range(600):
            used = time.clock_gettime_ns(clock)
            time.sleep(0.05)
            if time.clock_gettime_ns(clock) == used:
                return used
        pytest.fail("the worker never sleeps")

    asleep = time_used_once_asleep()
    for _ in range(50):
        np.testing.assert_array_equal(engine(pixels), expected)
    assert time_used_once_asleep() > asleep


def test_workers_end_with_their_engine(example):
    model, pixels, _ = example
    before, engine = workers(), model.compile("cpu", 3)
    engine(pixels)
    started = workers() - before
    assert len(started) == 2
    del engine
    gc.collect()
    for worker in started:
        worker.join(30)
        assert not worker.is_alive()


def test_it_runs_when_no_thread_can_start(example, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    model, pixels, expected = example
    monkeypatch.setattr(threading.Thread, "start", refuse)
    np.testing.assert_array_equal(model.compile("cpu", 3)(pixels), expected)


def test_it_runs_when_threads_are_green(example, monkeypatch):
    model, pixels, expected = example
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)
    np.testing.assert_array_equal(model.compile("cpu", 3)(pixels), expected)


FORK = """
import os, sys, threading
import popcnn
from popcnn.backends import cores
from tests.support import HAND_MADE

cores.allowed_cores = lambda: 3
case = HAND_MADE["mixed_scales_before_sign"]()
engine, pixels = case.model.compile("cpu", 3), case.pixels(64)
expected = engine(pixels)
if (child := os.fork()) == 0:
    sys.exit(0 if (engine(pixels) == expected).all() and threading.active_count() == 3 else 1)
assert os.waitpid(child, 0)[1] == 0
assert (engine(pixels) == expected).all()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_its_own_workers_and_both_exit(pytestconfig):
    command = [sys.executable, "-c", FORK]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, timeout=120).returncode == 0


def test_a_larger_batch_takes_no_more_working_memory(example, monkeypatch):
    model, pixels, expected = example
    engine = model.compile("cpu", 2)
    engine(pixels[:1])
    monkeypatch.setattr(memory, "allocate", lambda size: pytest.fail("it allocated"))
    np.testing.assert_array_equal(engine(pixels), expected)


def test_threads_beyond_the_cores_are_not_started(example):
    assert "8 threads, one a core, of the 20 asked for" in repr(example[0].compile("cpu", 20))
