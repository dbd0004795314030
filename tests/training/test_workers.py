import pytest
import torch

from popcnn import DeviceError, InputError
from popcnn.training.workers import Worker, device_of, worker_of_process_group, working


def test_each_worker_of_a_machine_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    worker = Worker(rank=5, count=8, local_rank=1, local_count=2)
    found = [str(device_of(worker, name)) for name in ("auto", "CUDA:1", "cpu")]
    assert found == ["cuda:1", "cuda:2", "cpu"]
    with pytest.raises(DeviceError, match="no cuda:3"):
        device_of(worker, "cuda:2")


def test_sharing_a_batch_needs_a_process_group():
    with pytest.raises(InputError, match="init_process_group"):
        worker_of_process_group()


def test_running_out_of_memory_is_explained():
    with (
        pytest.raises(DeviceError, match="smaller --batch"),
        working(Worker(), torch.device("cpu")),
    ):
        torch.empty(2**60)
