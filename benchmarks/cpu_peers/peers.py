"""Every peer's form of a float32 model, by kind, on the instructions that popcnn may use."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from benchmarks.cpu_peers import runtimes
from benchmarks.cpu_peers.checks import check_outputs
from benchmarks.cpu_peers.model_files import ModelFiles
from benchmarks.cpu_peers.timing import print_table
from popcnn.backends.cpu.runtime import host

KINDS = ("float32", "bf16", "int8")

Contestant = tuple[str, str]  # its kind and its name

_TARGET = host.host_target()
_IS_LIMITED = _TARGET.isa.name == "avx2" and "avx512f" in _TARGET.features
if _IS_LIMITED:
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() == "AVX2":  # popcnn loses VNNI too
        _vnni = {"avxvnni"}
        _TARGET = replace(_TARGET, features=_TARGET.features - _vnni, absent=_TARGET.absent | _vnni)
        host.host_target = lambda: _TARGET
    # OpenVINO gets VNNI if popcnn uses it. One variable limits oneDNN, and one its other kernels.
    _limit = "AVX2_VNNI" if _TARGET.has_dot_product else "AVX2"
    os.environ["OV_CPU_MAX_ISA"] = os.environ.setdefault("ONEDNN_MAX_CPU_ISA", _limit)

_NCNN_FLOAT32 = dict.fromkeys(("use_fp16_storage", "use_fp16_packed", "use_fp16_arithmetic"), False)
NCNN_INT8 = {"use_winograd_convolution": not _TARGET.has_dot_product}  # it loses to VNNI


def available(kinds: Collection[str]) -> list[str]:
    return [kind for kind in kinds if kind != "bf16" or _TARGET.has_bf16]


def checked_calls(
    files: ModelFiles, kinds: Collection[str], x: np.ndarray, threads: int, expected: np.ndarray
) -> dict[Contestant, runtimes.Call]:
    def ort(path):
        return runtimes.onnx_runtime_call(path, x, threads, bound=True)

    def openvino(path, precision):
        return runtimes.openvino_call(path, x, threads, precision=precision)

    def ncnn(path, **options):
        return runtimes.ncnn_call(path, files.ncnn_input(), threads, **options)

    peers = {
        ("float32", "ORT"): lambda: ort(files.source),
        ("float32", "OpenVINO"): lambda: openvino(files.source, "f32"),
        ("float32", "ncnn"): lambda: ncnn(files.ncnn(), **_NCNN_FLOAT32),
        ("bf16", "OpenVINO"): lambda: openvino(files.source, None),
        ("bf16", "ncnn default"): lambda: ncnn(files.ncnn()),
        ("bf16", "ncnn"): lambda: ncnn(files.ncnn(), use_bf16_storage=True),
        ("int8", "ORT"): lambda: ort(files.qdq()),
        ("int8", "OpenVINO QDQ"): lambda: openvino(files.qdq(), "f32"),
        ("int8", "OpenVINO NNCF"): lambda: openvino(files.nncf(), "f32"),
        ("int8", "OpenVINO NNCF bf16"): lambda: openvino(files.nncf(), None),
        ("int8", "ncnn"): lambda: ncnn(files.ncnn_int8(), **NCNN_INT8),
    }
    calls = {}
    for (kind, name), make_call in peers.items():
        if kind not in kinds or not _can_run(name, len(x)):
            continue
        try:
            calls[kind, name] = call = make_call()
        except NotImplementedError as error:
            print(f"{kind} {name} is left out: {error}", file=sys.stderr)
        else:
            check_outputs(kind, name, call(), expected)
    return calls


def _can_run(name: str, batch: int) -> bool:
    if name.endswith("bf16") and not _TARGET.has_bf16:
        return False
    return name.startswith("OpenVINO") or not (_IS_LIMITED or ("ncnn" in name and batch > 1))


def best(seconds: Mapping[Contestant, float]) -> dict[str, float]:
    """The least time of each kind, apart from popcnn's."""
    times: dict[str, float] = {}
    for (kind, name), time in seconds.items():
        if not name.startswith("popcnn"):
            times[kind] = min(time, times.get(kind, time))
    return times


def print_times(rows: Mapping[str, Mapping[Contestant, float]], threads: int) -> None:
    """A table for each kind, from each network's seconds an image."""
    print(f"{_TARGET.description}, {threads} thread(s). {runtimes.VERSIONS}.")
    if _IS_LIMITED:
        print(f"OpenVINO is limited to {os.environ['ONEDNN_MAX_CPU_ISA']}.")
        print("ONNX Runtime and ncnn cannot be limited, and are left out.")
    for kind in dict.fromkeys(kind for row in rows.values() for kind, _ in row):
        print(f"\nMilliseconds an image, {kind}:\n")
        times = {
            network: {name: 1e3 * time for (its, name), time in row.items() if its == kind}
            for network, row in rows.items()
        }
        print_table(times, "{:.3g}")
