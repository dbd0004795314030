"""Ctrl-C during a long native call. Python handles signals only while its main thread is free."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def run_interruptibly(call: Callable[[], None], stop: Callable[[], None]) -> None:
    """If a signal's handler raises, `stop` asks the call to end early, and this waits for that."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    with ThreadPoolExecutor(1, "popcnn") as helper:
        try:
            try:
                running = helper.submit(call)
            except RuntimeError:  # the system allows no more threads, or Python is exiting
                return call()
            return running.result()
        except BaseException:
            stop()
            raise
