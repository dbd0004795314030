"""Exports on every machine: integers and bits equal the reference's, as the engine's do."""

import numpy as np
import pytest

import popcnn
from tests.deploy.machines import MACHINES
from tests.support import (
    EXACT_CASES,
    FLOAT_CASES,
    HAND_MADE,
    assert_close_to_reference,
    assert_matches_reference,
    random_sbnn,
)
from tests.support.few_bits import mixed_layers

each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=list(MACHINES))

EXACT = {
    "binary": lambda: random_sbnn(200),
    "few_bits": lambda: mixed_layers("2", "2"),
    "int8": EXACT_CASES["int8_groups_and_shortcuts"],
    "several_arrays": HAND_MADE["several_inputs_and_outputs"],
}


@each_machine
@pytest.mark.parametrize("name", EXACT)
def test_every_layer_is_exact(name, machine, tmp_path):
    case = EXACT[name]()
    assert_matches_reference(machine.engine(case.model, tmp_path), case.model, case.inputs(2)[-1])


@each_machine
def test_float32(machine, tmp_path):
    case = FLOAT_CASES["convolutions_with_pools"]()
    assert_close_to_reference(machine.engine(case.model, tmp_path), case.model, case.inputs(2)[-1])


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
    case = EXACT_CASES["fixed_point_blocks"]()
    engine = MACHINES["armv7"].engine(case.model, tmp_path)
    assert_matches_reference(engine, case.model, case.inputs(2)[-1])
