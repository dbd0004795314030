"""What a network, a recipe and a trainer refuse."""

import numpy as np
import pytest

from popcnn import integer
from popcnn.errors import InputError, ModelError
from tests.integer import cases

PIXELS, CLASSES = np.zeros((6, 5, 3, 3), np.uint8), np.arange(6) % 4


def trainer(network=None, pixels=PIXELS, classes=CLASSES, batch=2):
    recipe = integer.Recipe(3, batch)
    return integer.Trainer(network or cases.flat(), pixels, classes, recipe, "reference")


def test_the_longest_sums_that_fit_are_taken_in_both_directions():
    net = integer.Network((1, 1, 1))
    widest = net.conv(net.input, 133_144, 1)
    assert widest.fan_out == net.dense(widest, 2).fan_in == 133_144


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda n, x: n.dense(x, 10), r"layer 1 \(Dense\): its sums of 270,000 terms could over"),
        (lambda n, x: n.conv(x, 133_145, 1), "133,145 terms could overflow 32 bits"),
        (lambda n, x: n.conv(x, 14_794), "133,146 terms"),  # of its input's gradient
        (lambda n, x: n.conv(n.conv(x, 14_794, 1), 1), r"layer 2 \(Conv\).*133,146 terms"),
        (lambda n, x: n.conv(n.conv(x, 20_000, 1), 20_000, 1), "weights. Use fewer channels"),
        (lambda n, x: n.conv(x, 0), "at least one channel"),
        (lambda n, x: n.conv(x, 2.5), r"layer 1 \(Conv\).*channels"),
        (lambda n, x: n.conv(x, 4, 301), r"layer 1 \(Conv\)"),
        (lambda n, x: n.conv(x, 4, padding=3), "padding"),
        (lambda n, x: n.conv(x, 4, stride=0), "stride"),
        (lambda n, x: n.max_pool(x, 9), "Use two pools"),
        (lambda n, x: n.mean_pool(x), "Use two pools"),
        (lambda n, x: n.mean_pool(x, 9, 1), "Use two pools"),
        (lambda n, x: n.add(x, n.conv(x, 3)), r"layer 2 \(Add\): its inputs' shapes differ"),
        (lambda n, x: n.relu(cases.flat().input), "this network's `input`"),
        (lambda n, x: n.dense(np.zeros(3), 2), "this network's `input`"),
    ],
)
def test_a_layer_is_refused_as_it_is_added(make, message):
    net = integer.Network((3, 300, 300))
    with pytest.raises(ModelError, match=message):
        make(net, net.input)


@pytest.mark.parametrize("shape", [(28, 28), (28, 28, 1), (1, 0, 4), (1, 5000, 4), (1, 2.5, 4)])
def test_an_input_shape_is_refused(shape):
    with pytest.raises(ModelError, match="input shape"):
        integer.Network(shape)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda n, x: x, "End it in a dense layer"),
        (lambda n, x: n.conv(x, 4), "End it in a dense layer"),
        (lambda n, x: n.dense(x, 1), "at least two classes"),
        (lambda n, x: n.mean_pool(x), "End it in a dense layer"),
        (lambda n, x: (n.relu(x), n.dense(x, 4)), r"no layer reads layer 1 \(Relu\)"),
    ],
)
def test_only_a_whole_classifier_is_trained(make, message):
    net = integer.Network((3, 5, 3))
    make(net, net.input)
    with pytest.raises(ModelError, match=message):
        trainer(net)


def test_a_batch_whose_sums_could_overflow_is_refused():
    with pytest.raises(ModelError, match=r"could overflow\. Use a smaller batch"):
        trainer(integer.build("resnet8", 4, (3, 32, 32)), batch=2**17)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("steps", 0), ("batch", 0), ("seed", -1), ("seed", 2**32), ("rate", 0), ("rate", 0.1)],
        *[("momentum", 0.9), ("momentum", 100), ("decay", 5e-4), ("shift", "2")],
        *[("exponents", "late"), ("generator", None), ("weights", 8)],
    ],
)
def test_a_recipe_names_its_bad_setting(name, value):
    with pytest.raises(InputError, match=f"^{name} is .*, not {value!r}"):
        integer.Recipe(**{"steps": 1, name: value})


def test_a_recipe_takes_numpy_integers_and_any_case():
    given = integer.Recipe(np.int8(100), rate=np.uint8(200), exponents=" Lagging")
    assert given == integer.Recipe(100, rate=200, exponents="lagging")
    assert given.steps * given.rate == 20_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": CLASSES[:5]}, "6 images but 5 labels"),
        ({"classes": CLASSES + 1}, "image 3 has the label 4, which is out of range"),
        ({"classes": CLASSES - 1}, "image 0 has the label -1"),
        ({"classes": CLASSES + 2**32}, "image 0 has the label 4294967296"),
        ({"classes": CLASSES / 1}, "one whole number an image"),
        ({"classes": np.eye(4, dtype=int)[CLASSES]}, "one whole number an image"),
        ({"pixels": PIXELS / 255}, "uint8 images .* not float64"),
        ({"pixels": PIXELS.transpose(0, 3, 1, 2)}, "with their channels last"),
        ({"batch": 7}, "6 images do not fill a batch of 7"),
    ],
)
def test_bad_examples_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        trainer(**arguments)


def test_an_untrained_network_predicts_nothing():
    with pytest.raises(ModelError, match="at least one step"):
        trainer().predict(PIXELS)


def test_resnet20_has_its_usual_size():
    kinds = [type(layer).__name__ for layer in integer.build("resnet20", 10, (3, 32, 32)).layers]
    assert [kinds.count(kind) for kind in ("Conv", "BatchNorm", "Add", "Dense")] == [21, 21, 9, 1]
