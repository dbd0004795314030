"""ONNX Runtime, OpenVINO and ncnn, each set for latency and called in its cheapest way."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import ncnn
import numpy as np
import onnxruntime
import openvino as ov

from benchmarks.cpu_peers import ncnn_files

Call = Callable[[], np.ndarray | Sequence[np.ndarray]]  # several outputs come as a sequence

VERSIONS = (
    f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {ov.__version__.split('-')[0]}, "
    f"ncnn {ncnn.__version__}"
)

onnxruntime.disable_telemetry_events()


def onnx_runtime_call(
    model: bytes | Path, x: np.ndarray, threads: int, bound: bool = False
) -> Call:
    """A `bound` call has its input and outputs fixed beforehand, which saves microseconds."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_free_dimension_override_by_name("batch", len(x))
    # Its workers spin during a run, but not on into the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    if bound:
        return _bound_call(session, feed)
    if len(session.get_outputs()) > 1:
        return lambda: session.run(None, feed)
    return lambda: session.run(None, feed)[0]


def _bound_call(session: onnxruntime.InferenceSession, feed: dict[str, np.ndarray]) -> Call:
    binding, outputs = session.io_binding(), list(map(np.empty_like, session.run(None, feed)))
    for name, x in feed.items():
        binding.bind_cpu_input(name, x)
    for port, y in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(port.name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)

    def call():
        session.run_with_iobinding(binding)
        return outputs

    return call


def openvino_call(
    model: bytes | Path | ov.Model,
    x: np.ndarray,
    threads: int,
    binary: int = 0,
    precision: str | None = "f32",
) -> Call:
    """`binary` layers must run on its one-bit kernel. A `precision` of None is its default."""
    core = ov.Core()
    if not isinstance(model, ov.Model):
        model = core.read_model(model)
        model.reshape(list(x.shape))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that all contestants share
    }
    if precision:
        settings["INFERENCE_PRECISION_HINT"] = precision
    compiled = core.compile_model(model, "CPU", settings)
    _check_kernels(compiled, binary)

    request = compiled.create_infer_request()
    request.set_input_tensor(ov.Tensor(x, shared_memory=True))
    outputs = [tensor.data for tensor in request.output_tensors]
    output = outputs if len(outputs) > 1 else outputs[0]
    infer = super(ov.InferRequest, request).infer  # skips the Python wrapper's argument handling
    nothing: dict = {}

    def call():
        infer(nothing, True, False)
        return output

    return call


def _check_kernels(compiled: ov.CompiledModel, binary: int) -> None:
    infos = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    kernels = [f"{x['layerType'].astype(str)} {x['primitiveType'].astype(str)}" for x in infos]
    if sum(kernel.startswith("BinaryConvolution jit") for kernel in kernels) != binary:
        raise RuntimeError(f"OpenVINO should run {binary} binary JIT kernels, but has {kernels}")
    wide = {kernel for kernel in kernels if "avx512" in kernel or "amx" in kernel}
    if wide and os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith("AVX2"):
        raise RuntimeError(f"OpenVINO should keep to AVX2, but has {wide}")


def ncnn_call(param: Path, x: np.ndarray, threads: int, **options: bool) -> Call:
    """It takes a batch of one. `options` are fields of `ncnn.Option`."""
    net = ncnn_files.load(param, num_threads=threads, **options)
    image, outputs = ncnn.Mat(x[0]).clone(), [f"out{n}" for n in range(len(net.output_names()))]

    def call():
        with net.create_extractor() as extractor:
            extractor.input("in0", image)
            return [extractor.extract(name)[1] for name in outputs]

    return call
