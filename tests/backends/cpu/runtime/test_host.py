"""The host's instruction set and cores."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import popcnn
from popcnn.backends import cores
from popcnn.backends.cpu.runtime.host import host_target

V2 = "30 24 0:26 {} /groups rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "37 36 0:33 {} /groups rw,relatime - cgroup cgroup rw,cpuacct,cpu"
OTHER = "22 1 8:1 / /with\\040space rw - ext4 /dev/sda1 rw"


def v1_limit(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100}


@pytest.mark.parametrize(
    ("membership", "mount", "files", "threads"),
    [
        ("0::/", V2.format("/"), {"cpu.max": "max 100000"}, 8),
        ("0::/", V2.format("/"), {"cpu.max": "250000 100000"}, 3),
        ("0::/", V2.format("/"), {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b:c", V2.format("/"), {"a/b:c/cpu.max": "600 100", "a/cpu.max": "10 100"}, 1),
        ("0::/a/b:c", V2.format("/"), {"a/b:c/cpu.max": "200 100", "a/cpu.max": "max 100"}, 2),
        ("0::/a", V2.format("/"), {"b/cpu.max": "100 100"}, 8),
        ("0::/a", OTHER, {"a/cpu.max": "100 100"}, 8),
        ("3:cpu:/", V1.format("/"), v1_limit(".", -1), 8),
        ("4:cpuset:/b\n3:cpuacct,cpu:/a\n0::/", V1.format("/"), v1_limit("a", 400), 4),
        ("3:cpu:/docker/1", V1.format("/docker/1"), v1_limit(".", 200), 2),
        ("3:cpu:/docker/1/a", V1.format("/docker/1"), v1_limit(".", 500) | v1_limit("a", 300), 3),
        ("3:cpu:/moved", V1.format("/docker/1"), v1_limit(".", 200), 2),
    ],
)
def test_the_default_follows_the_quota(membership, mount, files, threads, tmp_path):
    texts = {f"groups/{name}": text for name, text in files.items()}
    texts |= {"proc/self/cgroup": membership, "proc/self/mountinfo": f"{OTHER}\n{mount}"}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.default_threads(tmp_path) == threads


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cores.default_threads(tmp_path) == 8


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinity")
def test_the_default_follows_the_affinity():
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from popcnn.backends.cpu.backend import CpuBackend; print(CpuBackend().description)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("1 thread)\n")


@pytest.mark.parametrize(
    ("system", "hwcap", "expected"),
    [
        ("linux", 0x10119FFF, True),  # a Raspberry Pi 5
        ("linux", 0x887, False),  # a Raspberry Pi 4
        ("darwin", 0, True),
        ("win32", 0, True),
    ],
)
def test_arms_dot_product_is_asked_of_the_system(system, hwcap, expected, monkeypatch):
    library = SimpleNamespace(getauxval={16: hwcap}.get, IsProcessorFeaturePresent={43: 1}.get)
    with monkeypatch.context() as patch:
        patch.setattr("llvmlite.binding.get_process_triple", lambda: "aarch64-unknown-any")
        patch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"crc": True})
        patch.setattr("ctypes.CDLL", lambda name: library)
        patch.setattr("sys.platform", system)
        target = host_target()
    assert target.isa.name == "neon"
    assert target.has_dot_product == expected


def test_an_unknown_path_is_an_error(monkeypatch):
    monkeypatch.setenv("POPCNN_ISA", "sse9")
    with pytest.raises(popcnn.DeviceError, match=r"'sse9'.*avx512, avx2, neon, generic"):
        host_target()
