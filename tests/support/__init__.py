"""What the tests of every back end share.

case = random_sbnn(seed)                   # or random_graph(seed), or HAND_MADE[name]()
engine = case.model.compile("cpu")
for inputs in case.inputs(batch=3):        # floats, then pixels if the model takes them
    assert_matches_reference(engine, case.model, inputs)
"""

from tests.support.cases import Case
from tests.support.compare import (
    assert_close,
    assert_close_to_reference,
    assert_matches_reference,
    precisions,
)
from tests.support.hand_made import HAND_MADE
from tests.support.number_cases import EXACT_CASES, FLOAT_CASES
from tests.support.random_graphs import random_graph
from tests.support.random_networks import random_sbnn
from tests.support.recorded import NAMES, Recorded, six_network, xilinx_cnv

__all__ = [
    "EXACT_CASES",
    "FLOAT_CASES",
    "HAND_MADE",
    "NAMES",
    "Case",
    "Recorded",
    "assert_close",
    "assert_close_to_reference",
    "assert_matches_reference",
    "precisions",
    "random_graph",
    "random_sbnn",
    "six_network",
    "xilinx_cnv",
]
