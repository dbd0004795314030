"""The kernels compile for every generation, with no GPU at hand."""

import numpy as np
import pytest

import popcnn
from popcnn.backends.cuda.blueprint import Family
from popcnn.backends.cuda.compiler import compile_cubin
from popcnn.backends.cuda.profiling import ceiling_source
from popcnn.backends.cuda.target import Path, Target, choose_path
from popcnn.runtime.model import network_of
from tests.backends.cuda.blueprints import H100, blueprint_of

ELF = b"\x7fELF"
NAME = "*/ #error \n"


@pytest.fixture(scope="module")
def graph():
    """Pixels, floats and bits into products, and each kind of kernel."""
    random, b = np.random.default_rng(0), popcnn.Builder()
    x = b.input((3, 9, 12), name=NAME + "input")
    first = b.binary_conv(x, random.normal(size=(70, 3, 3, 3)), padding=1, name=NAME)
    sums = b.binary_conv(b.sign(first), random.normal(size=(130, 70, 3, 3)), padding=1)
    total = b.add(sums, b.truncate(first))
    floats = b.binary_conv(b.affine(b.max_pool(total, 2), 0.5), random.normal(size=(8, 130, 1, 1)))
    scores = b.binary_dense(b.sign(floats), random.normal(size=(10, 8 * 24)))
    mixed = b.mish(b.conv(b.depthwise_conv(floats, np.ones((8, 3, 3))), np.ones((7, 8, 1, 1))))
    model = b.build(scores, b.softmax(b.mean_pool(mixed, 2)))
    return network_of(model.with_preprocessing()).pixel_graph


def test_turing_has_tensor_cores_only_in_some_gpus():
    for name in ("Tesla T4", "NVIDIA T4G", "Tesla T10", "Quadro RTX 4000", "NVIDIA TITAN RTX"):
        assert choose_path(75, name) is Path.XOR
    for name in ("NVIDIA T400 4GB", "NVIDIA T600", "Quadro T1000", "NVIDIA GeForce MX550"):
        assert choose_path(75, name) is Path.POPC


@pytest.mark.parametrize(
    ("capability", "name", "path"),
    [
        (75, "Tesla T4", Path.XOR),
        (75, "GeForce GTX 1660", Path.POPC),
        (80, "A100", Path.MMA),
        (89, "GeForce RTX 4090", Path.MMA),
        (90, "H100", Path.WGMMA),
        (120, "GeForce RTX 5090", Path.INT8),
    ],
)
def test_every_kernel_compiles(graph, capability, name, path, capfd):
    assert choose_path(capability, name) is path
    target = Target(capability, 40, 2**16, path)
    blueprint = blueprint_of(graph, target)
    units = [unit for family in Family for unit in blueprint.write_units(family)]
    for source in [*units, ceiling_source(target)]:
        assert compile_cubin(source, target).startswith(ELF)
    assert capfd.readouterr() == ("", "")


def test_layer_names_stay_out_of_the_source(graph):
    assert "#error" not in blueprint_of(graph).write_units(Family.SINGLE)[0]


def test_the_dump_holds_the_source(tmp_path, monkeypatch):
    monkeypatch.setenv("POPCNN_DUMP", str(tmp_path))
    compile_cubin(ceiling_source(H100), H100)
    assert [path.read_text() for path in tmp_path.glob("*.cu")] == [ceiling_source(H100)]
