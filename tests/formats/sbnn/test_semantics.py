"""Random architectures, read from their two files, against SBNN's rules stated pixel by pixel."""

import numpy as np
import pytest

import popcnn
from popcnn.formats.sbnn.architecture import Conv, Output
from popcnn.runtime.model import network_of
from tests.support.random_networks import random_architecture, random_seeded_network
from tests.support.sbnn_files import write_toml, write_weights

SEEDS = range(30)


def sign(x, threshold=0):
    return np.where(x >= threshold, 1.0, -1.0)


def pool(x, height, width):
    rows, columns = range(0, x.shape[0], height), range(0, x.shape[1], width)
    return np.array([[x[r : r + height, c : c + width].max((0, 1)) for c in columns] for r in rows])


def convolve(x, filters, conv):
    starts = []
    for length, k, s in zip(x.shape[:2], conv.kernel, conv.stride, strict=True):
        if conv.padding == "valid":
            starts.append(range(0, length - k + 1, s))
        else:
            starts.append([p - ((length // s * s + k - length) >> 1) for p in range(0, length, s)])
    sums = np.zeros((len(starts[0]), len(starts[1]), conv.channels))
    for row, column, r, c in np.ndindex(*sums.shape[:2], *conv.kernel):
        y, z = starts[0][row] + r, starts[1][column] + c
        if 0 <= y < x.shape[0] and 0 <= z < x.shape[1]:
            sums[row, column] += x[y, z] @ filters[r, c]
    return sums


def forward(stated, numbers, image):
    """Each layer's output, (H, W, C) or (C,), from the numbers of the weight file."""

    def take(*shape):
        nonlocal numbers
        taken, numbers = np.split(numbers, [np.prod(shape)])
        return taken.reshape(shape)

    x, saved = image.transpose(1, 2, 0) if isinstance(stated[0], Conv) else sign(image), None
    for layer in stated:
        if isinstance(layer, Conv):
            sums = convolve(x, take(*layer.kernel, x.shape[2], layer.channels), layer)
            if layer.add_shortcut:
                pooled = layer.shortcut_pool or saved.shape[:2] != sums.shape[:2]
                added = (pool(saved, 2, 2) if pooled else saved)[..., : layer.shortcut_channels]
                sums[..., : added.shape[2]] += added
            saved = np.trunc(sums) if layer.save_shortcut else saved
            x = pool(sign(sums, take(layer.channels)), *(layer.pool or (1, 1)))
        else:
            x = x.reshape(-1) @ take(x.size, layer.channels)
            if not isinstance(layer, Output):
                x = sign(x, take(layer.channels))
            elif layer.scale_bias:
                x = x * take(layer.channels) + take(layer.channels)
        yield x
    assert not len(numbers)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_layer_follows_the_rules(seed, tmp_path):
    network = random_seeded_network(seed)
    text = write_weights(tmp_path / "net.csv", network)
    model = popcnn.load(write_toml(tmp_path / "net.toml", network.architecture), weights=text)
    floats = network.floats(1)
    trace = model.compile("reference").trace(floats)
    assert trace["output"].dtype == np.float32
    expected = forward(network.architecture.options, np.fromfile(text, sep=" "), floats[0])
    for (layer, _), values in zip(network, expected, strict=True):
        np.testing.assert_array_equal(np.moveaxis(trace[layer.name][0], 0, -1), values, layer.name)


def test_the_seeds_reach_every_option():
    networks = [random_architecture(seed).layers for seed in SEEDS]
    convs = [layer for layers in networks for layer in layers if layer.window]
    adders = [layer for layer in convs if layer.shortcut]
    assert {layers[0].window is None for layers in networks} == {False, True}
    assert {layers[0].saves_shortcut for layers in networks} == {False, True}
    assert {layers[-1].options.scale_bias for layers in networks} == {False, True}
    assert {layer.options.padding for layer in convs} == {"same", "valid"}
    assert {layer.channels for layer in convs} >= {3, 33, 48, 64, 128, 130, 256}
    assert any(len(set(layer.window.size)) == 2 for layer in convs)
    assert any(len(set(layer.window.stride)) == 2 for layer in convs)
    assert any(layer.pool and any(layer.pool.pad_after) for layer in convs)
    assert {layer.shortcut.pool is None for layer in adders} == {False, True}
    assert {layer.saves_shortcut for layer in adders} == {False, True}
    assert any(layer.shortcut.channels < layer.channels for layer in adders)


@pytest.mark.parametrize("seed", range(6))
def test_the_weights_for_twins_are_in_pytorchs_order(seed):
    network = random_seeded_network(seed)
    graph = network_of(network.model).graph
    for layer, arrays in network:
        filters = graph.producers[f"{layer.name}.sums"].operation.weights.values()
        expected = filters.transpose(0, 3, 1, 2).reshape(arrays.weights.shape)
        np.testing.assert_array_equal(arrays.weights, expected)
