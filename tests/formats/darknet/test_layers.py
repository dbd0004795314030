"""What the recorded outputs leave out, against PyTorch and Darknet's formulas."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from popcnn.formats.darknet.layers import ACTIVATIONS
from popcnn.vision import read_picture
from tests.support import assert_close, precisions
from tests.support.detectors import random_image

CONV = "[convolutional] activation=linear"


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


X = draw(3, 2, 4, 6)


def run(model, x=X):
    return model.compile("reference")(x)


def convolve(x, weights, bias=None, **options):
    tensors = (None if array is None else torch.tensor(array) for array in (x, weights, bias))
    return functional.conv2d(*tensors, **options).numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    "header", [struct.pack("<4i", 0, 1, 0, 7), struct.pack("<3iQ", 0, 2, 5, 7)], ids=len
)
def test_both_headers_load(load_text, header):
    model = load_text(CONV, [[3], [1, -2]], header=header)
    assert_close(run(model), 3 + X[:, :1] - 2 * X[:, 1:])


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("pad=1 padding=5", {"padding": 1}),
        ("padding=2 stride=2", {"padding": 2, "stride": 2}),
        ("stride=2 stride_y=1", {"stride": (1, 2)}),
        ("pad=1 dilation=2", {"padding": 2, "dilation": 2}),
    ],
)
def test_a_convolutions_geometry(load_text, keys, options):
    bias, weights = draw(5), draw(5, 2, 3, 3)
    model = load_text(f"{CONV} filters=5 size=3 {keys}", [bias, weights])
    assert_close(run(model), convolve(X, weights, bias, **options))


def test_the_default_activation_is_logistic(load_text):
    assert_close(run(load_text("[conv]", [[0], [1, 0]])), sigmoid(X[:, :1]))


def normalized(x):
    return x / (1e-4 + x.sum(1, keepdim=True))


FORMULAS = {
    "linear": lambda x: x,
    "leaky": lambda x: functional.leaky_relu(x, 0.1),
    "revleaky": lambda x: functional.leaky_relu(x, 0.1),
    "relie": functional.leaky_relu,
    "ramp": lambda x: x.relu() + 0.1 * x,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "hardtan": functional.hardtanh,
    "lhtan": lambda x: x.where(x <= 1, 0.001 * (x - 1) + 1).where(x >= 0, 0.001 * x),
    "plse": lambda x: (x / 8 + 0.5).where(x <= 4, (x - 4) / 100 + 1).where(x >= -4, (x + 4) / 100),
    "stair": lambda x: (x / 2).floor() + (x % 1) * (x.floor() % 2),
    "logistic": torch.sigmoid,
    "loggy": lambda x: 2 * x.sigmoid() - 1,
    "tanh": torch.tanh,
    "swish": functional.silu,
    "silu": functional.silu,
    "mish": functional.mish,
    "hard_mish": lambda x: x.where(x > 0, (x * x / 2 + x) * (x > -2)),
    "elu": functional.elu,
    "selu": lambda x: 1.0507 * functional.elu(x, 1.6732),
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "normalize_channels": lambda x: normalized(x.relu()),
    "normalize_channels_softmax": lambda x: normalized(x.exp()),
    "normalize_channels_softmax_maxval": lambda x: normalized((x - x.amax(1, True)).exp()),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(load_text, device, name):
    x = 5 * draw(3, 5, 4, 7)
    x[0, 0], x[1, :, 0] = x[0, 0].round(), x[1, :, 0] - 12  # the bends, and sums below the epsilon
    model = load_text(f"[conv] filters=5 activation={name}", [np.zeros(5), np.eye(5)], x.shape[1:])
    expected = FORMULAS[name](torch.tensor(x).double()).numpy()
    np.testing.assert_allclose(model.compile(device)(x), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    "layer", ["[activation]", "[shortcut] from=0", "[sam] from=0", "[conv] xnor=1", "[conn]"]
)
def test_every_activation_suits_every_layer(load_text, layer, name):
    values = {"[conv] xnor=1": [draw(3)], "[conn]": [draw(49)]}.get(layer)
    x, y = (run(load_text(f"[empty] {layer} activation={f}", values)) for f in ("linear", name))
    np.testing.assert_allclose(y, FORMULAS[name](torch.tensor(x).double()), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("kind", ["convolutional", "connected", "batchnorm"])
def test_a_norm_whose_variance_is_near_zero(load_text, kind):
    bias, weights, x = draw(2), np.eye(2), draw(3, 2, 1, 1)
    norm = scale, mean, variance = [2, -3], [0.5, 0.25], np.array([0, 1e-7])
    keys, values = {
        "convolutional": ("filters=2", [bias, *norm, weights]),
        "connected": ("output=2", [bias, weights, *norm]),
        "batchnorm": ("", [bias, *norm]),
    }[kind]
    keys += " activation=linear batch_normalize=1" * bool(keys)
    expected = (x[:, :, 0, 0] - mean) / np.sqrt(variance + 1e-5) * scale + bias
    output = run(load_text(f"[{kind}] {keys}", values, (2, 1, 1)), x)
    assert_close(output.reshape(3, 2), expected.astype(np.float32))


@pytest.mark.parametrize("pad_value", [None, -1, 0])
def test_xnor_takes_zero_as_negative_and_pads_as_asked(load_text, pad_value):
    bias, weights, x = draw(4), draw(4, 2, 3, 3).round(), X.round()
    model = load_text(f"{CONV} xnor=1 filters=4 size=3 pad=1", [bias, weights], pad_value=pad_value)
    fill = -1 if pad_value is None else pad_value
    signs = np.pad(np.where(x > 0, 1, -1), [(0,), (0,), (1,), (1,)], constant_values=fill)
    filters = np.where(weights > 0, 1, -1) * np.abs(weights).mean((1, 2, 3), keepdims=True)
    assert_close(run(model, x), convolve(signs.astype("f"), filters.astype("f"), bias))
    assert "bits x bits" in precisions(model)


@pytest.mark.parametrize(("after", "activated"), [("", False), ("[route] layers=0", True)])
def test_bin_output_drops_the_activation_unless_a_route_reads_it(load_text, after, activated):
    model = load_text(f"[conv] xnor=1 bin_output=1 activation=relu {after}", [[0], [1, 1]])
    assert run(model).min() == (0 if activated else -2)


def test_a_shortcut_takes_every_second_pixel_of_a_larger_map(load_text):
    layers = "[dropout] [maxpool] stride=2 [route] layers=1,1 [shortcut] from=0,-3,1"
    pooled = functional.max_pool2d(torch.tensor(X), 2).numpy()
    expected = np.concatenate([2 * (pooled + X[..., ::2, ::2]), pooled], axis=1)
    assert_close(run(load_text(layers)), expected)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("[reorg3d] stride=2", np.hstack([X[..., i::2, j::2] for i in (0, 1) for j in (0, 1)])),
        ("[crop] crop_height=2 crop_width=3", 2 * X[..., 1:3, 1:4] - 1),
        ("[crop] crop_height=4 crop_width=2 noadjust=1 flip=1", X[..., 2:4]),
        ("[upsample] stride=3 scale=.5", X.repeat(3, 2).repeat(3, 3) / 2),
        ("[empty] [activation] activation=logistic [sam] from=0", X * sigmoid(X)),
        ("[maxpool] size=1 stride_x=2", X[..., ::2]),
        ("[local_avgpool] size=3", functional.avg_pool2d(torch.tensor(X), 3, 1, 1, False, False)),
        ("[softmax] temperature=2 [cost] type=sse", (torch.tensor(X).flatten(1) / 2).softmax(1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layers_without_weights(load_text, layers, expected):
    assert_close(run(load_text(layers)), np.asarray(expected))


def test_a_convolution_may_follow_a_connected_layer(load_text):
    matrix = draw(3, 48)
    layers = f"[connected] output=3 activation=linear [dropout] {CONV}"
    model = load_text(layers, [np.zeros(3), matrix, [0], np.ones(3)])
    assert_close(run(model), (X.reshape(3, -1) @ matrix.sum(0)).reshape(3, 1, 1, 1))


def test_new_coords_and_anchors_on_an_input_that_is_not_square(load_text):
    head = "[yolo] classes=1 num=2 mask=1 anchors=9,9,3,2, new_coords=1 scale_x_y=2"
    x = sigmoid(draw(1, 6, 4, 6))
    across, down, width, height, objectness, score = x[0]
    rows, columns = np.indices((4, 6))
    expected = [
        (columns + 2 * across - 0.5) / 6,
        (rows + 2 * down - 0.5) / 4,
        4 * width**2 * 3 / 6,
        4 * height**2 * 2 / 4,
        objectness,
        score,
    ]
    boxes = run(load_text(head, shape=(6, 4, 6)), x)
    assert_close(boxes[0, :, :, 0], np.stack(expected, -1).astype("f"))


def test_a_gaussian_heads_uncertainty_lowers_its_class_scores(load_text):
    keys = "classes=3 num=3 mask=0,2 anchors=9,9,1,1,3,2 scale_x_y=1.2"
    x = draw(1, 2, 12, 4, 6)
    head = load_text(f"[Gaussian_yolo] {keys} uc_normalizer=1", shape=(24, 4, 6))
    plain = x[:, :, [0, 2, 4, 6, 8, 9, 10, 11]].reshape(1, 16, 4, 6)
    expected = run(load_text(f"[yolo] {keys}", shape=(16, 4, 6)), plain)
    expected[..., 5:] *= 1 - np.moveaxis(sigmoid(x[:, :, 1:8:2]).mean(2), 1, -1)[..., None]
    assert_close(run(head, x.reshape(1, 24, 4, 6)), expected)


def test_every_layer_has_its_number_in_a_trace(load_text):
    layers = "[conv] activation=leaky [dropout] [route] layers=-1 [maxpool] stride=2"
    traced = load_text(layers, [[0], [1, 0]]).compile("reference").trace(X)
    assert list(traced) == ["layer0.sums", "layer0", "layer1", "layer2", "layer3"]
    np.testing.assert_array_equal(traced["layer2"], np.maximum(X, X * np.float32(0.1))[:, :1])


@pytest.mark.parametrize(
    ("net", "last", "resize"),
    [
        ("", "[region] classes=1 anchors=1,1", "stretch"),
        ("letter_box=1", "[region] classes=1 anchors=1,1", "letterbox"),
        ("", "[avgpool] [softmax]", "darknet_crop"),
    ],
)
def test_the_model_carries_its_preprocessing(load_text, net, last, resize):
    model = load_text(f"[conv] filters=6 {last}", [draw(24)], (3, 4, 6), net=net)
    settings = model.preprocessing
    assert (settings.resize, settings.interpolation) == (resize, "align_corners")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4, 6, 3), np.uint8)
    assert_close(run(model, pixels), run(model, pixels.transpose(0, 3, 1, 2) / 255))


@pytest.mark.parametrize("size", [(24, 40), (41, 23), (9, 9), (8, 16), (16, 8), (3, 50)])
@pytest.mark.parametrize("extent", [(8, 16), (16, 8), (7, 7)])
def test_a_classifier_sees_the_crop_of_darknets_predict(load_text, extent, size):
    """The short side becomes the network's width. Past the image, its edge repeats."""
    model, image = load_text("[avgpool]", shape=(3, *extent)), random_image(*size)
    resized = [length * extent[1] // min(size) for length in size]
    planes = torch.tensor(image).permute(2, 0, 1)[None].double()
    planes = functional.interpolate(planes, resized, mode="bilinear", align_corners=True)
    rows, columns = (
        (np.arange(kept) + int((length - kept) / 2)).clip(0, length - 1)
        for kept, length in zip(extent, resized, strict=True)
    )
    expected = planes[0].permute(1, 2, 0).numpy()[rows][:, columns]
    Image.fromarray(image).save("image.png")
    np.testing.assert_allclose(read_picture("image.png", model), expected, atol=0.51)
