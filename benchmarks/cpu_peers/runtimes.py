"""ONNX Runtime and OpenVINO, each set for latency and called in its cheapest way."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime
import openvino as ov

Call = Callable[[], np.ndarray | Sequence[np.ndarray]]  # several outputs come as a sequence

VERSIONS = f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {ov.__version__.split('-')[0]}"


def as_list(outputs: np.ndarray | Sequence[np.ndarray]) -> list[np.ndarray]:
    return [outputs] if isinstance(outputs, np.ndarray) else list(outputs)


def onnx_runtime_call(model: bytes, x: np.ndarray, threads: int, bound: bool = False) -> Call:
    """A `bound` call has its input and outputs fixed beforehand, which saves microseconds."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_free_dimension_override_by_name("batch", len(x))
    # Its workers spin during a run, but not on into the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {"x": x}
    if bound:
        return _bound_call(session, x)
    if len(session.get_outputs()) > 1:
        return lambda: session.run(None, feed)
    return lambda: session.run(None, feed)[0]


def _bound_call(session: onnxruntime.InferenceSession, x: np.ndarray) -> Call:
    binding, outputs = session.io_binding(), list(map(np.empty_like, session.run(None, {"x": x})))
    binding.bind_cpu_input("x", x)
    for port, y in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(port.name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)

    def call():
        session.run_with_iobinding(binding)
        return outputs

    return call


def openvino_call(model: bytes | ov.Model, x: np.ndarray, threads: int, binary: int = 0) -> Call:
    """`binary` is the number of layers that must run on its one-bit kernel."""
    core = ov.Core()
    if isinstance(model, bytes):
        model = core.read_model(model)
        model.reshape(list(x.shape))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that all contestants share
    }
    compiled = core.compile_model(model, "CPU", settings)
    infos = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    kernels = [
        info["primitiveType"].astype(str)
        for info in infos
        if info["layerType"].astype(str) == "BinaryConvolution"
    ]
    if sum(kernel.startswith("jit") for kernel in kernels) != binary:
        raise RuntimeError(f"OpenVINO should run {binary} binary JIT kernels, but has {kernels}")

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
