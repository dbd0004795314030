import pytest

from popcnn.integer.cpu import tasks
from tests.backends.cpu.conftest import enough_cores, guards, isa

__all__ = ["enough_cores", "guards", "isa"]


@pytest.fixture(autouse=True)
def always_shared(monkeypatch):
    """Threads share even the kernels that are too short to be worth it."""
    monkeypatch.setattr(tasks, "SHARED_CYCLES", 1)
