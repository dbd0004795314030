import pytest

import popcnn
from popcnn.backends.cuda.codegen.target import Path
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.cuda.runtime.gpu import choose_path
from popcnn.backends.cuda.runtime.program import forced_schedule


@pytest.mark.parametrize(
    ("capability", "names", "path"),
    [
        (75, ["Tesla T4", "NVIDIA T4G", "Tesla T10", "Quadro RTX 4000", "NVIDIA TITAN RTX"], "xor"),
        (75, ["GTX 1660", "NVIDIA T400 4GB", "NVIDIA T600", "Quadro T1000", "MX550"], "popc"),
        (80, ["A100"], "mma"),
        (89, ["GeForce RTX 4090"], "mma"),
        (90, ["H100"], "wgmma"),
        (120, ["GeForce RTX 5090"], "int8"),
    ],
)
def test_each_gpu_gets_its_best_path(capability, names, path):
    assert {choose_path(capability, name) for name in names} == {Path(path)}


def test_a_forced_path_must_exist_on_the_gpu(monkeypatch):
    monkeypatch.setenv("POPCNN_CUDA_PATH", " Int8 ")
    assert choose_path(90, "H100") is Path.INT8
    monkeypatch.setenv("POPCNN_CUDA_PATH", "wgmma")
    with pytest.raises(popcnn.DeviceError, match="A100 has mma, xor, int8, popc"):
        choose_path(80, "A100")


def test_a_forced_schedule_must_exist(monkeypatch):
    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", " Latency ")
    assert forced_schedule() is Schedule.LATENCY
    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", "fast")
    with pytest.raises(popcnn.DeviceError, match="throughput, latency, single"):
        forced_schedule()
