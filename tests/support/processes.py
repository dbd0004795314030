"""Tests that fork, or that measure their process, need one that other tests have not used."""

import multiprocessing
import os
import signal
import traceback
from concurrent.futures import ProcessPoolExecutor

_PATIENCE = 60  # seconds, after which a process that hangs is ended


def in_fresh_process(function, *arguments):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, signal.alarm, (2 * _PATIENCE,)) as pool:
        return pool.submit(function, *arguments).result()


def start_child(check):
    """Forks. The child's status is 0 if `check` raises nothing."""
    if child := os.fork():
        return child
    try:
        signal.alarm(_PATIENCE)
        check()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
