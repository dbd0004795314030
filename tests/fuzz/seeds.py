"""Small, sound files of each format, which between them hold every operation and key."""

import itertools
import re
from pathlib import Path

import numpy as np

from popcnn.graph.file import network_bytes
from popcnn.graph.graph import Graph, Node
from popcnn.graph.interface import Interface, Port
from popcnn.graph.network import Network
from popcnn.graph.operations import Conv, Normalize
from popcnn.graph.tensor import FLOAT32, INT8, TERNARY, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from popcnn.runtime.model import network_of
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, tflite_cases, tflite_files
from tests.support.few_bits import WEIGHTS, FewBitSketch

_TESTS = Path(__file__).parents[1]
_LONGEST_PIECE, _LARGEST_SEED = 8, 20_000

# A space is a line break, and a bar an empty line.
_CFGS = """
    [conv] filters=8 size=3 pad=1 batch_normalize=1 activation=leaky | [maxpool] size=2 stride=2
    [conv] filters=33 size=3 stride=2 pad=1 xnor=1 bin_output=1 | [conv] filters=4 xnor=1
    [conv] filters=6 size=3 pad=1 groups=3 dilation=2 activation=mish | [shortcut] from=0
    [conv] filters=4 size=2 stride_x=2 stride_y=1 padding=1 cbn=1 | [avgpool] | [softmax]
    [connected] output=5 batch_normalize=1 activation=relu | [softmax] temperature=2.0 | [cost]
    [batchnorm] | [activation] activation=relu6 | [local_avgpool] size=3 stride=1 padding=2
    [dropout] | [upsample] stride=2 scale=0.5 | [maxpool] size=2 stride=2 | [route] layers=-1,-3
    [conv] filters=4 | [route] layers=-1 groups=2 group_id=1 | [reorg3d] stride=2
    [conv] filters=4 activation=swish | [reorg] stride=2 | [empty]
    [activation] activation=tanh | [avgpool] | [scale_channels] from=-2 | [sam] from=0
    [crop] crop_height=5 crop_width=3 noadjust=0 | [maxpool] size=5 stride=1
    [conv] filters=12 activation=linear | [region] classes=1 num=2 softmax=1 anchors=1,2,3.5,4
    [conv] filters=7 | [yolo] classes=2 num=2 mask=1 scale_x_y=1.1 new_coords=1 anchors=1,2,3,4
"""
_TOMLS = """
    [[layer]] type="output" channels=3 scale_bias=false
    [[layer]] type="dense" channels=9 | OUT
    CONV kernel=3 pool=2 | OUT
    CONV kernel=[1,2] stride=[2,1] padding="valid" | CONV kernel=3 pool=[3,2] | OUT
    CONV kernel=1 save_shortcut=true | CONV kernel=3 add_shortcut=true shortcut_channels=2 | OUT
    CONV kernel=1 save_shortcut=true pool=2 | CONV kernel=1 add_shortcut=true | OUT
    labels=["a","b"] [preprocess] mean=[128,120,9] resize="crop" bgr=true | CONV kernel=2 | OUT
"""


def cfgs():
    return _written_out(_CFGS, "[net] channels=3 height=8 width=6 letter_box=0 |")


def tomls():
    layers = {
        "CONV": '[[layer]] type="conv" channels=5',
        "OUT": '[[layer]] type="output" channels=2',
    }
    return _written_out(re.sub("CONV|OUT", lambda x: layers[x[0]], _TOMLS), "input=[3,5,4] |")


def tflites():
    forms = ("float16", "dynamic", "int8", "uint8")
    networks = [*map(tflite_files.classifier, forms), tflite_files.autoencoder("int8")]
    cases = (tflite_cases.content_of(case, form) for form, case in tflite_cases.PAIRS)
    return [*networks, tflite_files.detector(), *cases]


def checkpoints():
    return [path.read_bytes() for path in sorted(_TESTS.glob("*/samples/*.checkpoint"))]


def model_files():
    """The old versions, and a piece of the hand-made graphs for each pair of layers in them."""
    seeds = {path: path.read_bytes() for path in sorted(_TESTS.glob("graph/samples/*.popcnn"))}
    for make in (*HAND_MADE.values(), *EXACT_CASES.values(), *FLOAT_CASES.values()):
        network = network_of(make().model)
        graph = network.graph
        for node in graph.nodes:
            steps = (graph.producers.get(node.operands[0]), node)
            key = tuple(x and (type(x.operation), graph.types[x.name].format) for x in steps)
            if key not in seeds and (piece := _piece(network, node)):
                content = network_bytes(piece)
                seeds |= {key: content} if len(content) <= _LARGEST_SEED else {}
    return [*seeds.values(), *map(network_bytes, (_normalizing(), *few_bits()))]


def few_bits():
    """Each packing of weights, plain and with a code, and a model that declares bytes."""
    for weights, activations in zip(WEIGHTS, itertools.cycle(["2", "3signed", "1", "4"])):
        b = FewBitSketch(weights, activations)
        x = b.max_pool(b.layer(b.levels(b.input((9, 4, 5))), 17), 2)
        yield network_of(b.build(b.sums(x, 3, None)))
    for format, step, count in [(FLOAT32, 0.3, 5), (INT8, 3, 4), (INT8, 1, 1), (TERNARY, 1, 2)]:
        b = FewBitSketch("8", "3")
        rows = b.random.integers(0, count, (5, 8), np.int16)
        bias = np.zeros(5 * (format == FLOAT32), np.float32)
        conv = Conv(Weights.coded(format, (5, 1, 1, 8), rows, step, -1), Window((1, 1)), 1, bias)
        x = b.input((8, 3, 2))
        yield network_of(b.build(b.raw(conv, x if format == FLOAT32 else b.levels(x))))
    ports = (Port((1, 8, 3, 2), "int8", 0.02, -3),), (Port((1, 30), "uint8", 0.5, 9),)
    b = FewBitSketch("4", "8")
    graph = network_of(b.build(b.scaled(b.sums(b.levels(b.input((8, 3, 2))), 5)))).graph
    yield Network(graph, interface=Interface(*ports))


def _piece(network, last):
    """`last`, and what leads to it from the nearest floats. None if that is many layers."""
    graph, nodes, wanted = network.graph, [], {last.name}
    for node in reversed(graph.nodes):
        is_cut = graph.types[node.name].format == FLOAT32 and len(nodes) >= 2
        if node.name in wanted and not is_cut:
            wanted = wanted - {node.name} | set(node.operands)
            nodes.insert(0, node)
    inputs = {name: graph.types[name] for name in sorted(wanted)}
    preprocessing = network.preprocessing if inputs == graph.inputs else None
    piece = Graph(inputs, tuple(nodes), (last.name,))
    return Network(piece, preprocessing) if len(nodes) <= _LONGEST_PIECE else None


def _normalizing():
    """What no builder writes into a file."""
    x = TensorType(FLOAT32, (2, 3, 4))
    node = Node("y", Normalize(np.float32([1, 2]), np.float32([0.5, -3])), ("x",))
    graph = Graph({"x": x}, (node,), ("y",))
    return Network(graph, labels=("a", "b"), interface=Interface.implied_by(graph))


def _written_out(table, start):
    rows = (f"{start} {row}".split() for row in table.strip().splitlines())
    return ["".join(f"{word.strip('|')}\n" for word in row).encode() for row in rows]
