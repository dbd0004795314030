"""What an engine or a trainer holds while it idles, and gives back when it is dropped."""

import gc
import sys
import time

import psutil
import pytest

from popcnn import integer
from popcnn.backends import cores
from popcnn.backends.cpu.codegen import driver
from popcnn.integer.cpu import tasks
from tests.integer import cases
from tests.support.hand_made import Sketch
from tests.support.processes import in_fresh_process, start_child, status_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")


def eventually(condition):
    return any(condition() or time.sleep(0.01) for _ in range(3000))


def is_idle():
    start = time.process_time()
    time.sleep(0.1)
    return time.process_time() - start < 0.001


def code_bytes():
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(region.size for region in maps if region.path == "[anon]" and "x" in region.perms)


def make_and_drop(use, count):
    process = psutil.Process()
    threads = process.num_threads()
    for _ in range(count // 5):
        use()
    gc.collect()
    resident, code = process.memory_info().rss, code_bytes()
    for _ in range(count):
        use()
    assert eventually(lambda: process.num_threads() == threads)
    assert code_bytes() == code > 0
    return process.memory_info().rss - resident


def growth_of_engines():
    cores.allowed_cores, driver.SHARED_NANOSECONDS = lambda: 3, 0
    b = Sketch()
    model = b.build(b.dense(b.input((512,)), 64))
    x = b.random.normal(size=(40, 512))
    return make_and_drop(lambda: model.compile("cpu", 3)(x), 200)


def test_two_hundred_engines_leave_nothing():
    assert in_fresh_process(growth_of_engines) < 4 * 2**20


def life_of_a_trainer():
    def use():
        trainer = cases.trainer(network, "cpu", threads=3)
        trainer.train(1)
        return trainer

    cores.allowed_cores, tasks.SHARED_CYCLES = lambda: 3, 1
    network = integer.Network((1, 6, 6))
    network.dense(network.input, 3)
    assert make_and_drop(use, 10) < 4 * 2**20
    trainer, expected = use(), use().train()
    assert eventually(is_idle)

    def finish():
        assert trainer.train() == expected

    assert status_of(start_child(finish)) == 0
    finish()


def test_a_trainer_idles_forks_and_is_dropped_like_an_engine():
    in_fresh_process(life_of_a_trainer)
