import pytest
import torch

from popcnn.nn import BinaryConv2d, BinaryLinear, Sign


def test_sign_is_exact_and_passes_gradients_near_zero():
    x = torch.tensor([-torch.inf, -1.5, -1, -1e-30, 0, 0.3, 1, 1.5], requires_grad=True)
    y = Sign()(x)
    y.backward(torch.full_like(y, 3))
    assert y.tolist() == [-1, -1, -1, -1, 1, 1, 1, 1]
    assert x.grad.tolist() == [0, 0, 3, 3, 3, 3, 3, 0]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(BinaryLinear(3, 1, bias=False), (1, 3)), (BinaryConv2d(3, 1, 1, bias=False), (1, 3, 1, 1))],
)
def test_layers_multiply_by_the_signs_of_their_weights(layer, shape):
    layer.load_state_dict({"weight": torch.tensor([0.2, -0.01, 0]).reshape(shape)})
    y = layer(torch.tensor([1.0, 2, 4]).reshape(shape))
    y.backward(torch.ones_like(y))
    assert (y.item(), layer.weight.grad.flatten().tolist()) == (3, [1, 2, 4])
