import pytest

from benchmarks.networks import named_network
from popcnn.graph.operations import MaxPool, Normalize
from popcnn.graph.tensor import BINARY, UINT8
from popcnn.plan.fusion import make_plan
from popcnn.plan.summary import stage_name
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import optimize
from tests.support import EXACT_CASES, HAND_MADE
from tests.support.every_case import EVERY_CASE, graphs_and_inputs


def plan_of(model):
    return make_plan(optimize(network_of(model).pixel_graph))


@pytest.mark.parametrize("name", EVERY_CASE)
def test_stages_keep_their_contract(name):
    for graph, _ in graphs_and_inputs(EVERY_CASE[name]()):
        plan = make_plan(optimize(graph))
        in_memory, outputs = set(plan.inputs), {}
        for stage in plan.stages:
            assert set(stage.reads) <= in_memory
            assert stage.stores
            assert {store.name for store in stage.stores} <= set(stage.values)
            assert all(plan.types[n.name].extent == stage.domain.extent for n in stage.epilogue)
            assert all(isinstance(n.operation, MaxPool) for n in stage.pools)
            assert all(n.operation.window == stage.pool for n in stage.pools)
            pooled = {node.name for node in stage.pools}
            assert not any(pooled & set(n.operands) for n in stage.epilogue + stage.pools)
            if stage.pool and any(store.name not in pooled for store in stage.stores):
                assert stage.pool.size == stage.pool.stride
                axes = zip(stage.pooled_extent, stage.pool.size, stage.domain.extent, strict=True)
                assert all(count * size >= length for count, size, length in axes)
            in_memory |= {store.name for store in stage.stores if store.output is None}
            outputs |= {store.output: store.name for store in stage.stores}
        assert tuple(outputs[index] for index in range(len(graph.outputs))) == graph.outputs


@pytest.mark.parametrize("name", ["cifar10-vgg", "cifar10-resnet14"])
def test_each_sbnn_layer_is_one_stage(name):
    network = named_network(name)
    stages = plan_of(network.model).stages
    assert [stage_name(stage) for stage in stages] == [layer.name for layer, _ in network]
    assert stages[0].conv.kernel.input == UINT8
    assert {stage.conv.kernel.input for stage in stages[1:]} == {BINARY}


def test_a_shortcut_is_pooled_where_it_is_made():
    stages = {stage_name(s): s for s in plan_of(named_network("cifar10-resnet14").model).stages}
    assert [store.name for store in stages["conv5"].stores] == ["conv5", "conv5.pooled"]
    assert stages["conv7"].loads == ("conv5.pooled",)
    assert stages["conv6"].direct_threshold.name == "conv6"
    assert stages["conv7"].direct_threshold is None


@pytest.mark.parametrize(
    ("name", "lone_stages"),
    [
        ("pools_that_drop_the_edge", 0),
        ("float_shortcuts", 0),
        ("mixed_scales_before_pool", 0),
        ("overlapping_pools", 2),
        ("pool_that_drops_wanted_sums", 1),
        ("pixel_means_by_channel", 0),
        ("pixel_scales_by_channel", 1),
    ],
)
def test_only_what_cannot_be_fused_stands_alone(name, lone_stages):
    stages = plan_of(HAND_MADE[name]().model).stages
    assert sum(stage.conv is None for stage in stages) == lone_stages


def test_uint8_is_widened_in_each_stage_that_reads_it():
    graph = network_of(EXACT_CASES["bytes_that_several_stages_widen"]().model).graph
    plan = make_plan(graph)
    widenings = [
        sum(isinstance(node.operation, Normalize) for node in stage.epilogue)
        for stage in plan.stages
    ]
    assert sum(widenings) > 1 == max(widenings)
    assert not any(
        node.name in stage.loads
        for stage in plan.stages
        for node in graph.nodes
        if isinstance(node.operation, Normalize)
    )
