import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from popcnn import integer
from popcnn.integer.program.kernel import Call, Direction, Kernel, Product
from tests.integer import cases

pytestmark = pytest.mark.gpu

WORKER = """
import sys
import numpy as np
from torch import distributed
from tests.integer import cases

backend, folder, rank, count = sys.argv[1:]
store = f"file://{folder}/store"
distributed.init_process_group(backend, store, world_size=int(count), rank=int(rank))
trainer = cases.trainer(cases.residual(), "cuda", distributed=True)
trainer.train()
np.savez(f"{folder}/{rank}.npz", **trainer.state())
distributed.destroy_process_group()
"""


@pytest.mark.parametrize("options", [{}, cases.EVERY_OPTION], ids=["defaults", "every option"])
@pytest.mark.parametrize("name", cases.NETWORKS)
def test_awkward_networks_match_the_reference(name, options):
    cases.assert_matches_reference(cases.NETWORKS[name](), "cuda", **options)


@pytest.mark.parametrize("seed", range(16))
def test_random_networks_match_the_reference(seed):
    batch = 1 + seed**2
    options = cases.random_options(seed) | {"batch": batch, "images": 2 * batch + 3}
    cases.assert_matches_reference(cases.random_network(seed), "cuda", **options)


@pytest.mark.parametrize(
    ("name", "exponents"), [("mlp", "exact"), ("lenet", "lagging"), ("resnet8", "lagging")]
)
def test_named_networks_match_the_reference_on_a_full_batch(name, exponents):
    network = integer.build(name, 10, (1, 28, 28))
    options = {"steps": 2, "batch": 128, "images": 300, "exponents": exponents}
    cases.assert_matches_reference(network, "cuda", **options)


def test_a_weight_gradient_passes_32_bits():
    from popcnn.integer.cuda.machine import CudaMachine

    machine, pixels, one = CudaMachine(0), 40_000_000, (1, 1)
    operands = [machine.allocate(16 * pixels) for _ in range(2)]
    for memory, value in zip(operands, (127, -127), strict=True):
        memory.write(0, np.full(16 * pixels, value, np.int8))
    total = machine.allocate(16 * 16 * 8)
    product = Product(Direction.WEIGHTS, pixels, one, one, one, one, (0, 0), 16, 16, False)
    kernel = Kernel(0, 0, ("int8", "int8", "int64"), (), product)
    call = Call(kernel, tuple(memory.address for memory in (*operands, total)))
    machine.prepare([[[call]]])[0]()
    assert (total.read(0, 16 * 16 * 8).view(np.int64) == -(127**2) * pixels).all()


# NCCL gives each worker a GPU of its own, and Gloo lets them share one.
@pytest.mark.parametrize(("backend", "count"), [("nccl", 1), ("gloo", 3)])
def test_workers_match_the_reference(backend, count, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    command, root = [sys.executable, "-c", WORKER, backend, tmp_path], Path(__file__).parents[3]
    workers = [subprocess.Popen([*command, str(i), str(count)], cwd=root) for i in range(count)]
    expected = cases.trainer(cases.residual(), "reference")
    expected.train()
    assert [worker.wait(120) for worker in workers] == [0] * count
    for rank in range(count):
        np.testing.assert_equal(dict(np.load(tmp_path / f"{rank}.npz")), expected.state())
