"""A float32 ONNX model in each form that a peer runs. A form is made once, and kept as a file."""

from __future__ import annotations

import contextlib
import logging
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import openvino as ov

from benchmarks.cpu_peers import ncnn_files, runtimes


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    """Writes a file that is missing, along with any `.bin` file of its weights."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with contextlib.redirect_stdout(sys.stderr):  # converters report their progress
                write(draft := Path(scratch, path.name).absolute())
            for file in filter(Path.exists, (draft.with_suffix(".bin"), draft)):
                file.rename(path.with_name(file.name))
    return path


@dataclass(frozen=True)
class ModelFiles:
    source: Path  # the other forms are kept beside it
    x: np.ndarray  # images on which int8 is calibrated

    def qdq(self) -> Path:
        """Unsigned activations suit x86's multiplications."""
        return self.quantized("QDQ", "QUInt8", "QInt8")

    def quantized(self, form: str, activations: str, weights: str) -> Path:
        """From ONNX Runtime's quantizer, by its names for a format and two types."""

        def write(path: Path) -> None:
            from onnxruntime import quantization as q

            logging.getLogger().setLevel(logging.ERROR)
            q.quant_pre_process(self.source, path, skip_symbolic_shape=True)
            name = onnx.load(path).graph.input[0].name
            feeds = ({name: x} for x in self.x[:, None])
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            x, w, style = q.QuantType[activations], q.QuantType[weights], q.QuantFormat[form]
            q.quantize_static(
                path, path, reader, style, per_channel=True, activation_type=x, weight_type=w
            )

        return self._kept(f"{form}-{activations}-{weights}.onnx", write)

    def nncf(self) -> Path:
        """From OpenVINO's quantizer."""

        def write(path: Path) -> None:
            import nncf

            nncf.set_log_level(logging.ERROR)
            model = ov.Core().read_model(self.source)
            model = nncf.quantize(
                model, nncf.Dataset(list(self.x[:, None])), subset_size=len(self.x)
            )
            ov.save_model(model, path, compress_to_fp16=False)

        return self._kept("nncf.xml", write)

    def ncnn(self) -> Path:
        def write(path: Path) -> None:
            outputs = [port.name for port in onnx.load(self.source).graph.output]
            body = path.with_name("body.onnx")
            onnx.utils.extract_model(self.source, body, [self._ncnn_start()], outputs)
            ncnn_files.convert(body, self.ncnn_input()[:1], path)

        return self._kept("ncnn.param", write)

    def ncnn_int8(self) -> Path:
        return self._kept(
            "ncnn-int8.param",
            lambda path: ncnn_files.quantize(self.ncnn(), self.ncnn_input(), path),
        )

    def ncnn_input(self) -> np.ndarray:
        """ncnn has no strided slices, with which YOLOX starts. It is spared what comes first."""

        def write(path: Path) -> None:
            model = onnx.load(self.source)
            del model.graph.output[:]
            model.graph.output.add().name = self._ncnn_start()
            start = model.SerializeToString()
            np.save(path, [runtimes.onnx_runtime_call(start, x, 1)()[0] for x in self.x[:, None]])

        return np.load(self._kept("ncnn-input.npy", write))

    def _ncnn_start(self) -> str:
        nodes = onnx.load(self.source).graph.node
        return next(node.input[0] for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul"))

    def _kept(self, name: str, write: Callable[[Path], object]) -> Path:
        return kept(self.source.with_name(name), write)
