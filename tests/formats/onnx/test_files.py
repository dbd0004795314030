"""What ONNX files may hold beside a list of nodes, and files that are no good."""

import contextlib
import gzip
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, parser

import popcnn
from popcnn import ModelError
from tests.formats.onnx.graphs import Sketch, assert_as_runtime, imported, runtime_outputs
from tests.support import assert_close

X = np.random.default_rng(0).standard_normal((2, 2, 6, 6), np.float32)


@pytest.fixture
def proto():
    s = Sketch(opset=13)
    x = s.Pad(s.input("N", 2, 6, 6), [0, 0, 1, 1, 0, 0, 1, 1], mode="reflect")
    x = s.Conv(x, s.normal(2, 2, 3, 3), strides=[2, 2], dilations=[1, 1], group=1)
    x = s.AveragePool(s.Resize(x, "", np.float32([1, 1, 2, 2])), kernel_shape=[5, 5])
    x = s.Reshape(s.Transpose(s.Slice(x, [0], [1], [1]), perm=[0, 2, 3, 1]), [-1, 4])
    return s.model(s.Softmax(s.MatMul(x, s.normal(4, 2))))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models" / "net.onnx"


def assert_file_runs(path, expected):
    assert_close(popcnn.load(path).compile("reference")(X), *expected, tolerance=1e-5)


def from_text(text, opset=18):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>\n{text}')


def test_importing_popcnn_does_not_import_onnx():
    code = "import sys, popcnn, popcnn.cli; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_gzip(proto, path):
    packed, content = path.with_name("NET.ONNX.GZ"), gzip.compress(proto.SerializeToString())
    packed.write_bytes(content)
    assert_file_runs(packed, runtime_outputs(proto, X))
    packed.write_bytes(content[:-20])
    with pytest.raises(ModelError, match=r"NET.ONNX.GZ is truncated"):
        popcnn.load(packed)


def test_weights_among_the_inputs_nodes_out_of_order_and_no_opset(proto, path):
    expected, nodes = runtime_outputs(proto, X), list(proto.graph.node)
    for x in proto.graph.initializer:
        proto.graph.input.insert(0, helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    del proto.opset_import[:], proto.graph.node[:]
    proto.graph.node.extend([helper.make_node("Unread", ["x0"], ["nowhere"]), *reversed(nodes)])
    path.write_bytes(proto.SerializeToString())
    assert_file_runs(path, expected)


def save_apart(proto, path):
    onnx.save(proto, path, save_as_external_data=True, location="net.data", size_threshold=0)


def test_external_data(proto, path, tmp_path):
    expected, data = runtime_outputs(proto, X), path.with_name("net.data")
    save_apart(proto, path)
    assert_file_runs(path, expected)

    # A download cache keeps the files elsewhere, under other names.
    for number, file in enumerate((path, data)):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert_file_runs(path, expected)

    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(
        ModelError, match=r"net.onnx: the weights 'c\d' are in 'net.data', from byte"
    ):
        popcnn.load(path)
    data.resolve().unlink()
    with pytest.raises(ModelError, match="which is missing"):
        popcnn.load(path)


def test_functions_and_a_constant_branch():
    proto = from_text("""
        net (float[N, 2, 6, 6] x) => (float[N, 2, 6, 6] y) {
            twice = own.Twice <slope = 0.25> (x)
            shape = Shape <start = 1, end = 2> (x)
            two = Constant <value_ints = [2]> ()
            is_two = Equal(shape, two)
            y = If (is_two) <
                then_branch = yes () => (float[N, 2, 6, 6] a) { a = Tanh(twice) },
                else_branch = no () => (float[N, 2, 6, 6] b) { b = Sin(twice) }
            >
        }
        <domain: "own", opset_import: ["": 18]>
        Once <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
        <domain: "own", opset_import: ["": 18, "own": 1]>
        Twice <slope> (x) => (y) {
            half = own.Once <slope: float = @slope> (x)
            y = own.Once <slope: float = @slope> (half)
        }
    """)
    assert_as_runtime(proto, X)


@pytest.mark.parametrize(
    ("last", "message"), [("own.F0", "calls itself"), ("Neg", "200,000 nodes")]
)
def test_functions_without_end(last, message):
    callees = [*(f"own.F{number}" for number in range(1, 40)), last]
    bodies = "".join(
        f'<domain: "own", opset_import: ["": 18, "own": 1]> '
        f"F{number} (x) => (y) {{ t = {callee}(x) y = {callee}(t) }}"
        for number, callee in enumerate(callees)
    )
    with pytest.raises(ModelError, match=message):
        imported(from_text("net (float[1, 2] x) => (float[1, 2] y) { y = own.F0(x) }" + bodies))


def test_unsupported_operators_are_listed_together():
    s = Sketch()
    x = s.Add(s.Acos(s.Asin(s.Asin(s.input(1, 3)))), s.Tan(s.normal(3)))
    proto = s.model(s.Mine(s.Add(x, s.RandomNormal(shape=[3]))))
    proto.graph.node[-1].domain = "my.domain"
    with pytest.raises(ModelError) as error:
        imported(proto)
    assert str(error.value).startswith(
        """sketch.onnx: popcnn does not run these operators: Asin (nodes "asin0'", "asin1'"); """
        """Acos (node "acos2'"); RandomNormal (node "randomnormal5'"); """
        """my.domain.Mine (node "mine7'")."""
    )


HUGE = 10**12
BAD_NODES = {
    "past the limit": [
        lambda s, x: s.Add(x, s.ConstantOfShape([10**6, 10**6])),
        lambda s, x: s.Add(x, s.Range(0, HUGE, 1)),
        lambda s, x: s.Add(x, s.Tile(s.normal(1), [HUGE])),
        lambda s, x: s.Relu(s.Tile(x, [1, 1, 10**6, 10**6])),
        lambda s, x: s.Add(s.Expand(x, [10**9, 1, 1, 1]), s.normal(6)),
    ],
    "needs a table": [
        lambda s, x: s.Pad(x, [0, 0, 0, HUGE, 0, 0, 0, 0]),
        lambda s, x: s.Resize(x, "", "", [1, 2, HUGE, 6]),
        lambda s, x: s.ConvTranspose(x, s.normal(2, 1, 1, 1), strides=[HUGE, 1]),
        lambda s, x: s.ReduceSum(s.Tile(x, [1, 1, 1, 3 * 10**6]), [3]),
    ],
    "needs a constant there": [lambda s, x: s.Conv(x, x), lambda s, x: s.Reshape(x, x)],
    "cannot reshape": [lambda s, x: s.Reshape(x, [5, -1])],
    "cannot broadcast": [lambda s, x: s.Add(x, s.normal(5))],
    "larger than its input": [lambda s, x: s.MaxPool(x, kernel_shape=[7, 7])],
    "no earlier node gives": [lambda s, x: s.Relu("nothing"), lambda s, x: s.Relu("relu0")],
    "NaN": [lambda s, x: s.Conv(x, np.full((1, 2, 1, 1), np.nan, np.float32))],
    "is malformed": [lambda s, x: s.DepthToSpace(x, blocksize="two")],
    r"cannot reshape \(3,\)": [lambda s, x: s.Add(x, s.Reshape(s.normal(3), [2]))],
    "from its constant inputs": [lambda s, x: s.Add(x, s.CumSum([1, 2, 3], 5))],
}


@pytest.mark.parametrize("message", BAD_NODES)
def test_an_impossible_node_is_named(message):
    for write in BAD_NODES[message]:
        s = Sketch()
        proto = s.model(write(s, s.input(1, 2, 6, 6)))
        with pytest.raises(ModelError, match=rf"sketch.onnx: node .* \(\w+\).*{message}"):
            imported(proto)


def test_huge_and_damaged_declarations(proto):
    with pytest.raises(ModelError, match=r"input 'x0'.*past the limit"):
        imported(proto, input_shape=(2, 10**6, 10**6))
    for length, message in ((HUGE, "past the limit"), (99, "'c1' is damaged")):
        proto.graph.initializer[1].dims[0] = length
        with pytest.raises(ModelError, match=message):
            imported(proto)


def test_an_opset_too_old(proto):
    proto.opset_import[0].version = 4
    with pytest.raises(ModelError, match=r"opset 4.*version_converter"):
        imported(proto)


def test_truncated_and_foreign_files(proto, path):
    content = proto.SerializeToString()
    graph_end = content.index(proto.graph.SerializeToString()) + proto.graph.ByteSize()
    foreign = [b"some text\n", b"\x1f\x8b..."]
    for damaged in (*(content[:length] for length in range(0, graph_end, 23)), *foreign):
        path.write_bytes(damaged)
        with pytest.raises(ModelError, match=r"net.onnx is truncated, or is not an ONNX model"):
            popcnn.load(path)


@pytest.mark.filterwarnings("ignore:.*works across the first axis")
def test_no_flipped_bit_gives_another_error(proto, path):
    content, loaded = proto.SerializeToString(), 0
    for position in range(0, len(content), 3):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        with contextlib.suppress(ModelError):
            loaded += bool(popcnn.load(path).output_shapes)
    assert 0 < loaded < len(content) // 3
