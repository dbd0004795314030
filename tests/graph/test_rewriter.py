from unittest import mock

import pytest

from popcnn.errors import ModelError
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.rewriter import Rewriter, as_pass, drop_unused
from popcnn.graph.tensor import FLOAT32, TensorType

RELU, TANH = ops.Clip(0.0, None), ops.Activation("tanh")


def relus(*outputs, **sources):
    """Each keyword is a layer, with the tensor that it reads. The input is "x"."""
    nodes = tuple(Node(name, RELU, (source,)) for name, source in sources.items())
    return Graph({"x": TensorType(FLOAT32, (4,))}, nodes, outputs)


def wiring(graph):
    return " ".join(f"{node.name}({','.join(node.operands)})" for node in graph.nodes)


@as_pass
def merge_relus(rewriter, node):
    if before := rewriter.nodes.get(node.operands[0]):
        rewriter.define(node.name, RELU, *before.operands)


def test_a_rule_sees_earlier_edits_and_nodes_that_lose_their_readers_go():
    assert wiring(merge_relus(relus("c", a="x", b="a", c="b"))) == "c(x)"
    assert wiring(merge_relus(relus("c", "a", a="x", b="a", c="b"))) == "a(x) c(x)"


def test_a_graph_without_edits_is_not_built_again():
    graph = relus("a", a="x", unused="x")
    assert merge_relus(graph) is graph


def test_layers_that_were_unused_stay_until_they_are_dropped():
    graph = merge_relus(relus("c", a="x", unused="a", b="x", c="b"))
    assert wiring(graph) == "unused(x) c(x)"
    assert wiring(drop_unused(graph)) == "c(x)"


def test_added_nodes_get_free_names_and_stay_beside_the_visited_node():
    rewriter = Rewriter(relus("c", a="x", b="a", c="b"))
    first = rewriter.add("c", TANH, "x")
    for node in rewriter.visit():
        if node.name == "a":
            rewriter.define_chain("a", [TANH, TANH, RELU], "x")
            rewriter.outputs += [rewriter.add("c", TANH, "a"), first]
            rewriter.add("never read", TANH, "a")
    assert wiring(rewriter.finish()) == "c'(x) a.0(x) a.1(a.0) a(a.1) c''(a) b(a) c(b)"


def test_a_node_can_be_edited_before_its_visit():
    rewriter = Rewriter(relus("b", a="x", b="a"))
    rewriter.define("b", TANH, "a")
    assert [node.operation for node in rewriter.visit()] == [RELU, TANH]


@pytest.mark.parametrize(("edit", "kind"), [("redirect", ops.Clip), ("alias", ops.AsFloat)])
def test_later_nodes_read_past_a_tensor_that_stays_an_output(edit, kind):
    rewriter = Rewriter(relus("a", "b", a="x", b="a"))
    getattr(rewriter, edit)("a", "x")
    graph = rewriter.finish()
    assert wiring(graph) == "a(x) b(x)"
    assert type(graph.nodes[0].operation) is kind


def test_a_new_type_reaches_the_nodes_that_follow():
    rewriter = Rewriter(relus("b", a="x", b="a"))
    rewriter.define_input("x", TensorType(FLOAT32, (2, 2)))
    assert [rewriter.types[node.name].shape for node in rewriter.visit()] == [(2, 2)] * 2
    assert rewriter.finish().inputs["x"].shape == (2, 2)


def test_an_ill_typed_edit_names_its_layer():
    with pytest.raises(ModelError, match="layer 'a': it takes channels 0 up to 9"):
        Rewriter(relus("a", a="x")).define("a", ops.Slice(0, 9), "x")


def test_the_work_is_linear_in_the_graph():
    count = 2000
    graph = relus(f"n{count}", n0="x", **{f"n{i + 1}": f"n{i}" for i in range(count)})
    with mock.patch.object(ops.Clip, "infer", autospec=True, side_effect=ops.Clip.infer) as infer:
        assert wiring(merge_relus(graph)) == f"n{count}(x)"
    assert infer.call_count <= 2 * count
