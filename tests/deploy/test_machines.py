"""Exports on every machine: integers and bits equal the reference's, as the engine's do."""

import pytest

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
