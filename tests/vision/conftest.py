import pytest

DEVICES = ["reference", "cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    """Each device. "emulated" runs the GPU's code for images and boxes on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "emulated":
            from tests.backends.cuda.emulated_gpu import emulate_gpu

            emulate_gpu(patch)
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
