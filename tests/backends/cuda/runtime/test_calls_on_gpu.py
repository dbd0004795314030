"""Arrays, streams, slices and graphs, on a real GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popcnn
from popcnn.backends.cuda.runtime.gpu import open_gpu
from popcnn.backends.cuda.runtime.nvjpeg import JpegDecoder
from popcnn.vision import Detector
from tests.support.cases import Case
from tests.support.detectors import toy_detector
from tests.support.processes import in_fresh_process

pytestmark = pytest.mark.gpu
BATCH = 3000


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def model():
    random, b = np.random.default_rng(0), popcnn.Builder()
    x = b.sign(b.binary_conv(b.input((3, 10, 12)), random.normal(size=(40, 3, 3, 3)), padding=1))
    x = b.sign(b.binary_conv(x, random.normal(size=(70, 40, 3, 3)), padding=1), 9)
    x = b.binary_dense(b.max_pool(x, 2), random.normal(size=(16, 70 * 30)))
    return b.build(b.affine(x, 0.5)).with_preprocessing(mean=128, scale=1 / 64)


@pytest.fixture(scope="module")
def pixels(model):
    return Case(model).pixels(BATCH)


@pytest.fixture(scope="module")
def expected(model, pixels):
    return model.compile("reference")(pixels)


@pytest.fixture
def engine(model):
    return model.compile("cuda")


@pytest.fixture
def x(torch, pixels):
    return torch.from_numpy(pixels).cuda()


def equal(y, expected):
    return np.array_equal(y.cpu().numpy(), expected)


def test_any_batch_in_any_order(engine, x, expected):
    for batch in (1, 700, 0, 3, BATCH, 700, 65, 1):
        y = engine(x[:batch])
        assert y.is_cuda and equal(y, expected[:batch])


def test_a_graph_follows_arrays_that_move(engine, x, expected):
    results = [engine(x[start : start + 2000]) for start in range(5)]
    assert all(equal(y, expected[start : start + 2000]) for start, y in enumerate(results))


def test_arrays_at_odd_addresses(engine, torch, x, expected):
    shifted = torch.zeros(x.numel() + 1, dtype=x.dtype, device="cuda")[1:].view(x.shape).copy_(x)
    out = torch.zeros(expected.size + 1, device="cuda")[1:].view(expected.shape)
    assert equal(engine(shifted, out=out), expected)


def test_strided_and_half_precision_inputs(engine, model, torch, x, expected):
    (floats,) = Case(model).floats(BATCH)
    half = torch.from_numpy(floats).cuda().half().contiguous(memory_format=torch.channels_last)
    assert equal(engine(half.requires_grad_()), expected)
    assert equal(engine(x[::3]), expected[::3])


@pytest.mark.parametrize("explicit", [False, True])
def test_work_is_ordered_on_the_callers_stream(engine, torch, x, expected, explicit):
    engine(x)
    stream, late, out = torch.cuda.Stream(), torch.zeros_like(x), torch.zeros(BATCH, 16).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        engine(late)
        torch.cuda._sleep(50_000_000)
        late.copy_(x)
        assert engine(late, out=out, stream=stream if explicit else None) is out
        assert equal(out, expected)


@pytest.mark.parametrize("batch", [1, BATCH])
@pytest.mark.parametrize("schedule", ["", "single"])
def test_capture_in_the_callers_graph(model, torch, x, expected, batch, schedule, monkeypatch):
    monkeypatch.setenv("POPCNN_CUDA_SCHEDULE", schedule)
    engine = model.compile("cuda")
    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x[:batch])
    with torch.cuda.graph(graph):
        y = engine(static)
    for _ in range(2):
        static.copy_(x[:batch])
        graph.replay()
        assert equal(y, expected[:batch])


def test_a_batch_past_the_workspace_runs_in_slices(model, x, expected, monkeypatch):
    monkeypatch.setattr("popcnn.backends.cuda.runtime.program.WORKSPACE_BYTES", 2**18)
    assert equal(model.compile("cuda")(x), expected)


def test_numpy_arrays_go_through_in_chunks(model, pixels, expected, monkeypatch):
    monkeypatch.setattr("popcnn.backends.cuda.runtime.host_arrays.CHUNK_BYTES", 2**16)
    np.testing.assert_array_equal(model.compile("cuda")(pixels), expected)


def test_threads_on_their_own_streams(engine, torch, x, pixels, expected):
    def work(start):
        rows = slice(start, start + 1 + start * 300)
        with torch.cuda.stream(torch.cuda.Stream()):
            on_gpu = all(equal(engine(x[rows]), expected[rows]) for _ in range(20))
        return on_gpu and np.array_equal(engine(pixels[rows]), expected[rows])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


def test_new_batch_sizes_while_another_thread_waits_for_the_device(engine, torch, x, expected):
    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(lambda: all(equal(engine(x[:n]), expected[:n]) for n in range(300)))
        while not calls.done():
            torch.cuda.synchronize()
        assert calls.result()


def test_cupy_arrays(engine, pixels, expected):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream() as stream:
        for options in ({}, {"stream": stream}):
            y = engine(cupy.asarray(pixels)[::2], **options)
            np.testing.assert_array_equal(y.get(), expected[::2])


def call_with_jax(model, pixels):
    import jax

    y = model.compile("cuda")(jax.numpy.asarray(pixels))
    assert isinstance(y, jax.Array)
    return np.asarray(y)


def test_jax_arrays(model, pixels, expected, monkeypatch):
    """A thread of JAX's polls its streams from then on, and would break other tests' captures."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pytest.importorskip("jax")
    np.testing.assert_array_equal(in_fresh_process(call_with_jax, model, pixels), expected)


def test_unsuitable_arrays_are_named(engine, model, torch, x):
    for call, message in [
        (lambda: engine(x[:, :5]), "must have the shape"),
        (lambda: engine(x.permute(0, 3, 1, 2).int()), "int32"),
        (lambda: engine(x, out=torch.zeros(BATCH, 16)), "on the host"),
        (lambda: engine(x, out=torch.zeros(BATCH, 12).cuda()), "out must be float32"),
        (lambda: engine(x, out=torch.zeros(16, BATCH).cuda().T), "contiguous"),
        (lambda: engine(x, stream="default"), "stream must be"),
        (lambda: model.compile("reference")(x), "the input is on a GPU"),
    ]:
        with pytest.raises(popcnn.InputError, match=message):
            call()


def test_float_input_keeps_float32_accuracy():
    random, b = np.random.default_rng(1), popcnn.Builder()
    model = b.build(b.binary_conv(b.input((3, 20, 20)), random.normal(size=(64, 3, 7, 7))))
    floats = random.normal(size=(4, 3, 20, 20)).astype(np.float32)
    floats[0, 0, 0, 0], floats[1, 0, 0, 0] = np.inf, np.nan
    wanted = model.compile("reference")(floats)
    # Sums of 147 terms reach about 50, where a float32 step is 4e-6.
    np.testing.assert_allclose(model.compile("cuda")(floats), wanted, rtol=0, atol=6e-5)


def test_profile_sets_stages_against_the_ceiling(engine, pixels):
    stages = engine.profile(pixels)
    assert [stage.name for stage in stages] == [stage.name for stage in engine.summary().stages]
    assert all(stage.seconds > 0 and stage.share_of_ceiling > 0 for stage in stages)


def test_dropping_an_engine_leaves_a_capture_whole(model, torch, x, pixels, expected, monkeypatch):
    """Every kind of the driver's and nvJPEG's objects is released during the capture."""

    def own(owner, handle, release):
        return real_own(owner, handle, lambda x: (release(x), released.add(release.__name__)))

    gpu, kept, released = open_gpu(0), model.compile("cuda"), set()
    real_own = gpu.own
    monkeypatch.setitem(vars(gpu), "own", own)  # `setattr` would leave the method on the instance
    engine, detector = model.compile("cuda"), Detector(toy_detector(), device="cuda")
    engine(x), engine(pixels), detector(pixels[0]), detector(x[:2])
    with gpu:
        cycle = [engine, detector, JpegDecoder(gpu, gpu.target(), 3)]
    cycle.append(cycle)
    gpu.finish_releases()
    released.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kept(x)
        del engine, detector, cycle
        gc.collect()
        gpu.finish_releases()
        doubled = 2 * y
    graph.replay()
    assert equal(doubled, 2 * expected)
    destroyed = ("cuEvent", "cuGraph", "cuGraphExec", "cuStream", "nvjpegJpegState")
    freed = {"cuMemFree", "cuMemFreeHost", "cuModuleUnload"}
    assert released == freed | {f"{kind}Destroy" for kind in destroyed}


def test_dropping_an_engine_neither_waits_nor_harms_its_queued_work(model, torch, x, expected):
    engine, stream = model.compile("cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        engine(x)
        torch.cuda._sleep(2_000_000_000)
        y = engine(x)
        del engine
        assert not stream.query()
        assert equal(y, expected)


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "copied"])
def test_an_output_is_allocated_on_the_stream_that_writes_it(engine, torch, x, expected, step):
    """Else it could get memory that work on the current stream has yet to write."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    engine(x[::step], stream=stream)
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    torch.full(expected[::step].shape, 7.0, device="cuda")  # freed at once, and filled late
    y = engine(x[::step], stream=stream)
    torch.cuda.synchronize()
    assert equal(y, expected[::step])


def test_pytorchs_private_call_still_gives_its_current_stream(torch, x):
    from popcnn.backends.cuda.runtime.gpu_arrays import library_of

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert library_of(type(x)).current_stream(x) == stream.cuda_stream


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_out_may_overlap_the_input(torch, shift):
    random, b = np.random.default_rng(0), popcnn.Builder()
    y = b.conv(b.input((8, 40, 40)), random.normal(size=(8, 8, 3, 3)), padding=1)
    engine = b.build(y).compile("cuda")
    memory = torch.randn(402, 8, 40, 40, device="cuda")
    wanted = engine(memory[1:401])
    assert torch.equal(engine(memory[1:401], out=memory[1 + shift :][:400]), wanted)


def test_outputs_that_overlap_are_refused(torch):
    b = popcnn.Builder()
    source = b.input((8,))
    engine, y = b.build(b.relu(source), b.tanh(source)).compile("cuda"), torch.ones(3, 8).cuda()
    with pytest.raises(popcnn.InputError, match="share memory"):
        engine(y.clone(), out=(y, y))
