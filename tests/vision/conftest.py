import os
import shutil

import pytest

DEVICES = ["reference", "cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    """Each device. "emulated" runs the GPU's code for images and boxes on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "emulated":
            _emulate_gpu(patch)
        yield request.param


@pytest.fixture
def to_device(device, monkeypatch):
    """From a NumPy array to a PyTorch tensor on the GPU."""
    torch = pytest.importorskip("torch")
    if device == "cuda":
        return lambda array: torch.from_numpy(array).cuda()
    if device != "emulated":
        pytest.skip("GPU arrays need a GPU")

    class EmulatedTensor(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    return lambda array: torch.from_numpy(array).as_subclass(EmulatedTensor)


def _emulate_gpu(patch):
    if not shutil.which("g++"):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("emulating the CUDA kernels needs g++")
    from cuda.bindings import driver as cuda

    from popcnn.runtime.devices import open_backend
    from tests.backends.cuda.emulated_gpu import EmulatedBackend, emulate_driver

    def open_emulated(device, *options):
        return EmulatedBackend() if device == "emulated" else open_backend(device, *options)

    emulate_driver(patch)
    idle = (cuda.CUresult.CUDA_SUCCESS, cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)
    patch.setattr(cuda, "cuStreamIsCapturing", lambda stream: idle)
    for module in ("runtime.model", "runtime.engine", "vision.detector", "vision.classifier"):
        patch.setattr(f"popcnn.{module}.open_backend", open_emulated)
