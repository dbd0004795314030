"""Huge batches, threads, workers, Ctrl-C and dropping, on a real GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popcnn
from tests.support.cases import Case
from tests.support.hand_made import Sketch
from tests.support.processes import in_fresh_process, start_child, status_of
from tests.support.served import call_all, served_case, services

pytestmark = pytest.mark.gpu
DISTINCT = 7  # images in a huge batch: an offset that wraps lands on another of them


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    yield torch
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def wide():
    """An image takes 3,072 values in, 65,536 between the stages, and 2,048 out."""
    b = Sketch()
    case = Case(b.finish(b.conv(b.stem(64, (32, 32)), 2)))
    pixels = case.pixels(DISTINCT)
    return case.model.compile("cuda"), pixels, case.model.compile("reference")(pixels)


def require_gigabytes(torch, count):
    if torch.cuda.get_device_properties(0).total_memory < count * 10**9:
        pytest.skip(f"it needs a GPU of {count} GB")


def assert_repeats(torch, engine, images, expected, repeats):
    y = engine(torch.from_numpy(images).cuda().repeat(repeats, 1, 1, 1))
    wanted = torch.from_numpy(expected).cuda().flatten()
    assert all((part == wanted).all() for part in y.view(repeats, -1).split(10_000))


def test_gpu_arrays_past_31_bits(torch, wide):
    require_gigabytes(torch, 24)
    assert_repeats(torch, *wide, 200_000)


def test_host_arrays_past_31_bits(wide):
    engine, pixels, expected = wide
    y = engine(np.tile(pixels, (150_000, 1, 1, 1)))
    assert y.size > 2**31
    assert all((part == expected).all() for part in y.reshape(150, 1000, *expected.shape))


def test_a_large_pool_with_more_than_four_billion_threads(torch):
    b = popcnn.Builder()
    model = b.build(b.max_pool(b.sign(b.input((1, 32, 32))), 15, stride=1, padding=7))
    x = np.random.default_rng(0).normal(-2.7, size=(DISTINCT, 1, 32, 32)).astype(np.float32)
    assert_repeats(torch, model.compile("cuda"), x, model.compile("reference")(x), 20_000)


def test_many_callers_and_a_spawned_worker():
    all_services = services("cuda")
    with ThreadPoolExecutor(8) as pool:
        for call in [pool.submit(service) for service in all_services * 200]:
            call.result()
    in_fresh_process(call_all, all_services)


def fork_after_cuda_has_started():
    def check():
        for call in (*all_services, model.compile, lambda: model.compile("cuda")):
            with pytest.raises(popcnn.DeviceError, match="'spawn'"):
                call()
        all_services.clear()
        gc.collect()

    all_services, model = services("cuda"), served_case().model
    status = status_of(start_child(check))
    call_all(all_services)
    return status


def test_a_forked_child_is_told_to_spawn_and_its_parent_goes_on():
    assert in_fresh_process(fork_after_cuda_has_started) == 0


def test_ctrl_c_while_a_graphs_pointers_move(torch, monkeypatch):
    from cuda.bindings import driver

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", "throughput")
    case = served_case()
    engine, pixels = case.model.compile("cuda"), case.pixels(16)
    x = torch.from_numpy(pixels).cuda()
    out = engine(x[:8])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(driver, "cuGraphExecKernelNodeSetParams", interrupt)
        engine(x[8:], out=out)
    engine(x[8:], out=out)
    np.testing.assert_array_equal(out.cpu().numpy(), case.model.compile("reference")(pixels[8:]))


def test_all_that_dropped_engines_took_is_released(monkeypatch):
    from popcnn.backends.cuda.runtime.gpu import Gpu, open_gpu

    def counting_own(gpu, owner, handle, release):
        held.append(release.__name__)
        return own(gpu, owner, handle, lambda x: (held.remove(release.__name__), release(x)))

    open_gpu(0)  # which stays
    held, own = [], Gpu.own
    monkeypatch.setattr(Gpu, "own", counting_own)
    all_services = services("cuda")
    assert "cuMemFree" in held
    del all_services
    gc.collect()
    open_gpu(0).finish_releases()
    assert held == []
