"""Exports on every machine: integers and bits equal the reference's, as the engine's do."""

import numpy as np
import pytest

import popcnn
from tests.deploy.machines import MACHINES
from tests.support import (
    EXACT_CASES,
    FLOAT_CASES,
    HAND_MADE,
    Case,
    assert_close,
    assert_matches_reference,
    random_sbnn,
)
from tests.support.few_bits import mixed_layers

each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=list(MACHINES))

EXACT = {
    "few_bits": lambda: mixed_layers("2", "2"),
    "int8": EXACT_CASES["int8_convolutions"],
    "several_arrays": HAND_MADE["several_inputs_and_outputs"],
}


def results(case, machine, folder):
    """Each output, with the reference's."""
    inputs, engines = (
        case.inputs(2)[-1],
        (machine.engine(case.model, folder), case.model.compile("reference")),
    )
    outputs = (engine(*inputs) for engine in engines)
    return zip(*(y if isinstance(y, tuple) else (y,) for y in outputs), strict=True)


@each_machine
@pytest.mark.parametrize("name", EXACT)
def test_outputs_are_exact(name, machine, tmp_path):
    for output, expected in results(EXACT[name](), machine, tmp_path):
        np.testing.assert_array_equal(output, expected, strict=True)


@each_machine
def test_every_binary_layer_is_exact(machine, tmp_path):
    case = random_sbnn(200)
    assert_matches_reference(machine.engine(case.model, tmp_path), case.model, case.inputs(2)[-1])


@each_machine
def test_float32(machine, tmp_path):
    for output, expected in results(FLOAT_CASES["convolutions_with_pools"](), machine, tmp_path):
        assert_close(output, expected, tolerance=5e-6)


@each_machine
def test_subnormal_floats_decide_signs(machine, tmp_path):
    """Armv7's vectors would take them for 0."""
    tiny, b = np.float32(1e-45), popcnn.Builder()
    x = b.input((3,))
    model = b.build(b.sign(x, [0, tiny, -tiny]), b.sign(b.affine(x, [1e-40] * 3, [0] * 3)))
    inputs = np.float32([[-tiny, 0, -2 * tiny], [-1, 1, -tiny]])
    direct, scaled = machine.engine(model, tmp_path)(inputs)
    assert direct.tolist() == [[-1, -1, -1], [-1, 1, 1]]
    assert scaled.tolist() == model.compile("reference")(inputs)[1].tolist()
    assert scaled[1, 0] == -1


def test_64_bit_means_with_32_bit_pointers(tmp_path):
    for output, expected in results(
        EXACT_CASES["fixed_point_blocks"](), MACHINES["armv7"], tmp_path
    ):
        np.testing.assert_array_equal(output, expected, strict=True)


@pytest.mark.parametrize("filters", [48, 96])
def test_lookup_of_16_filters_with_a_narrower_shortcut(filters, tmp_path):
    """Only WebAssembly's vectors of filters are shorter than a word of the epilogue."""
    b, random = popcnn.Builder(), np.random.default_rng(filters)
    x = b.sign(b.input((24, 5, 7)))
    shortcut, sums = (
        b.binary_conv(x, random.choice([-1, 1], (count, 24, 3, 3)), padding=1)
        for count in (filters * 2 // 3, filters)
    )
    case = Case(b.build(b.add(sums, shortcut), shortcut))
    for output, expected in results(case, MACHINES["wasm32"], tmp_path):
        np.testing.assert_array_equal(output, expected, strict=True)
