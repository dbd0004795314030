"""Ctrl-C. A call that would take many seconds must be left unfinished; nothing here is timed."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu.codegen import compiler
from popcnn.backends.cpu.runtime import program
from tests.support.served import served_case


@pytest.fixture(autouse=True)
def usual_handler():
    """A shell starts its background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def slow_model(side, size):
    """Each output is 1 for an input of zeros."""
    b, filters = popcnn.Builder(), np.ones((16, 16, size, size))
    return b.build(b.conv(b.input((16, side, side)), filters, np.ones(16), stride=2))


def lazy_arrays(model, batch):
    shapes = (*model.input_shapes, *model.output_shapes)
    return [np.zeros((batch, *shape), np.float32) for shape in shapes]


def wait_for_start(out):
    for _ in range(60_000):
        if out.flat[0] or out.flat[-1]:
            return
        time.sleep(0.001)


def interrupt(engine, x, out):
    def press_ctrl_c():
        wait_for_start(out)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor(1) as user:
        user.submit(press_ctrl_c)
        engine(x, out=out)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_big_batch_stops_and_the_engine_goes_on(threads):
    model = slow_model(96, 31)
    engine, (x, out) = model.compile("cpu", threads), lazy_arrays(model, 1000)
    interrupt(engine, x, out)
    assert not out[-1].any()
    assert (engine(x[:4]) == 1).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_one_huge_image_stops_within_its_stage(threads):
    model = slow_model(2048, 31)
    x, out = lazy_arrays(model, 1)
    interrupt(model.compile("cpu", threads), x, out)
    assert 0 < out[0, 0].mean() < 0.9


def test_other_threads_run_during_a_call():
    model = slow_model(96, 31)
    engine, (x, out) = model.compile("cpu", 1), lazy_arrays(model, 40)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine, x, out=out)
        wait_for_start(out)
        assert not out.flat[-1]
    assert out.all()


@pytest.mark.parametrize("can_start_threads", [True, False])
def test_a_long_call_that_is_left_alone_is_exact(can_start_threads, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(program, "LONG_NANOSECONDS", 1)
    if not can_start_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    case = served_case()
    engine, pixels = case.model.compile("cpu", 2), case.pixels(70)
    np.testing.assert_array_equal(engine(pixels), case.model.compile("reference")(pixels))


def test_a_compile_stops_between_units_and_keeps_those_it_has(tmp_path, monkeypatch):
    def compile_unit(source, target):
        sources.append(source)
        if len(sources) == 3:
            signal.raise_signal(signal.SIGINT)
        return object_code(source, target)

    case, sources, object_code = served_case(), [], compiler.object_code
    engine = case.model.compile("cpu", 1)
    monkeypatch.setenv("POPCNN_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "UNIT_LENGTH", 1)
    monkeypatch.setattr(compiler, "object_code", compile_unit)
    with pytest.raises(KeyboardInterrupt):
        engine(*case.floats(5))
    np.testing.assert_array_equal(engine(*case.floats(5)), engine(case.pixels(5)))
    assert len(sources) == len(set(sources)) + 1 > 10
