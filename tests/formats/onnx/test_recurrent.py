"""Recurrent layers, against ONNX Runtime."""

import numpy as np
import pytest

from popcnn import ModelError
from tests.formats.onnx.graphs import Sketch, assert_as_runtime, imported

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, FEATURES, SIZE = 5, 3, 4


def layer(s, kind, x, *later, **settings):
    """Its outputs, with the batch first."""
    directions = 1 + (settings.get("direction") == "bidirectional")
    rows = (directions, GATES[kind] * SIZE)
    weights = (
        s.normal(*rows, FEATURES),
        s.normal(*rows, SIZE) / 2,
        s.normal(directions, 2 * rows[1]),
    )
    inputs = s.Transpose(x, perm=[1, 0, 2]), *weights, *later
    y, *last = getattr(s, kind)(*inputs, outputs=2 + (kind == "LSTM"), hidden_size=SIZE, **settings)
    return s.Transpose(y, perm=[2, 0, 1, 3]), *(s.Transpose(x, perm=[1, 0, 2]) for x in last)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("RNN", {"direction": "reverse", "clip": 0.7}),
        (
            "RNN",
            {"activations": ["ScaledTanh"], "activation_alpha": [2.0], "activation_beta": [0.3]},
        ),
        ("GRU", {"clip": 1.5}),
        ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}),
        ("LSTM", {"direction": "bidirectional", "clip": 0.6}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Elu", "Affine"],
                "activation_alpha": [0.3, 0.5, 0.7],
                "activation_beta": [0.4, 0.1],
            },
        ),
    ],
)
def test_settings(kind, settings):
    s = Sketch()
    outputs = layer(s, kind, s.input("n", STEPS, FEATURES), **settings)
    assert_as_runtime(s.model(*outputs), s.normal(3, STEPS, FEATURES))


@pytest.mark.parametrize(
    ("kind", "device"), [("RNN", "reference"), ("GRU", "reference"), ("LSTM", "cpu")]
)
def test_lengths_and_first_states_at_run_time(kind, device):
    s = Sketch()
    x, lengths = s.input("n", STEPS, FEATURES), s.input("n", dtype=np.int32)
    first = s.Transpose(s.input("n", 2, SIZE), perm=[1, 0, 2])
    more = (s.Neg(first), s.normal(2, 3 * SIZE)) if kind == "LSTM" else ()
    outputs = layer(s, kind, x, lengths, first, *more, direction="bidirectional")
    inputs = s.normal(4, STEPS, FEATURES), np.int32([5, 1, 3, 0]), s.normal(4, 2, SIZE)
    assert_as_runtime(s.model(*outputs), *inputs, device=device)


def test_a_long_sequence_is_refused_at_once():
    s = Sketch()
    with pytest.raises(ModelError, match="512 steps in a recurrent layer"):
        imported(s.model(*layer(s, "GRU", s.input(1, 10**6, FEATURES))))
