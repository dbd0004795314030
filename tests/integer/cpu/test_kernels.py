import numpy as np
import pytest

from popcnn.backends.cpu.target import INSTRUCTION_SETS
from popcnn.integer.program.kernel import Direction, Product
from tests.integer.cpu import kernels

pytestmark = pytest.mark.usefixtures("isa", "guards")


def seeds(isa, threads, count):
    """Each path and number of threads draws its own."""
    first = 100 * list(INSTRUCTION_SETS).index(isa) + 10 * threads
    return range(first, first + count)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_products_of_odd_shapes(isa, threads):
    cases = [case for seed in seeds(isa, threads, 4) for case in kernels.random_products(seed)]
    kernels.assert_match_the_interpreter(cases, threads)


@pytest.mark.parametrize("threads", [1, 3])
def test_every_operation(isa, threads):
    cases = [kernels.random_instructions(seed) for seed in seeds(isa, threads, 2)]
    kernels.assert_match_the_interpreter(cases, threads)


@pytest.mark.parametrize(
    ("images", "size", "is_unsigned"),
    [(8, (130, 130), True), (4, (1, 34_000), False)],
    ids=["many tiles", "one long row"],
)
def test_weights_sum_past_32_bits(images, size, is_unsigned):
    product = Product(
        Direction.WEIGHTS, images, size, size, (1, 1), (1, 1), (0, 0), 2, 2, is_unsigned
    )

    def extremes(shape, is_unsigned):
        return np.broadcast_to([127, 127 if is_unsigned else -127], shape)

    assert images * size[0] * size[1] * 127**2 > 2**31
    kernels.assert_match_the_interpreter([kernels.product_case(product, extremes)], threads=1)
