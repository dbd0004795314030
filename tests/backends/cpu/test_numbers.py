"""Float32 and int8 stages, glue and heads: on every path, in guarded memory."""

import pytest

from popcnn.backends.cpu.target import INSTRUCTION_SETS
from tests.support import (
    EXACT_CASES,
    FLOAT_CASES,
    assert_close_to_reference,
    assert_matches_reference,
)

PATHS = list(INSTRUCTION_SETS)

pytestmark = pytest.mark.usefixtures("always_shared")


@pytest.mark.parametrize("name", [*FLOAT_CASES, *EXACT_CASES])
def test_hand_made_graphs(name, guards):
    case = (FLOAT_CASES | EXACT_CASES)[name]()
    check = assert_matches_reference if name in EXACT_CASES else assert_close_to_reference
    for inputs in case.inputs(5):
        check(case.model.compile("cpu", 2), case.model, inputs)
