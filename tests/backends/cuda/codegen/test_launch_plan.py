from dataclasses import replace

import numpy as np
import pytest

import popcnn
from benchmarks.networks import named_network
from popcnn.backends.cuda.codegen.target import Path
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.runtime.model import network_of
from tests.backends.cuda.launch_plans import A100, H100, launch_plan_of, sliced_shortcuts
from tests.support.hand_made import Sketch


@pytest.fixture(scope="module")
def resnet():
    return network_of(named_network("cifar10-resnet14").model).pixel_graph


def dense_model(inputs):
    b = popcnn.Builder()
    return b.build(b.binary_dense(b.sign(b.input((inputs,))), np.ones((4, inputs))))


def test_hopper_overlaps_small_kernels_at_batch_1_and_takes_wgmma_at_full_load(resnet):
    launch_plan = launch_plan_of(resnet)
    pairs = zip(launch_plan.steps, launch_plan.launches(1), strict=True)
    assert {launch.module for step, launch in pairs if step.work.taps == 1} == {"latency"}
    assert {launch.module for launch in launch_plan.launches(1024)[1:-1]} == {"throughput"}
    assert all(choice.kernel.startswith("wgmma") for choice in launch_plan.choices())


def test_older_gpus_run_a_small_batch_in_one_launch(resnet):
    launch_plan = launch_plan_of(resnet, A100)
    (launch,) = launch_plan.launches(1)
    assert launch.is_cooperative and launch.blocks == A100.multiprocessors
    assert len(launch_plan.launches(1024)) == len(launch_plan.steps)


@pytest.mark.parametrize("target", [H100, A100, replace(A100, capability=75, shared_bytes=2**16)])
def test_every_launch_is_compiled_and_fits(resnet, target):
    launch_plan = launch_plan_of(resnet, target)
    for batch in (1, 2, 7, 33, 200, launch_plan.max_batch):
        for launch in launch_plan.launches(batch):
            assert launch.module in [schedule.value for schedule in launch_plan.schedules]
            assert launch.shared_bytes <= target.shared_bytes and launch.blocks >= 1


def test_only_the_first_and_last_kernels_touch_the_callers_arrays(resnet):
    first, *middle, last = launch_plan_of(resnet).launches(64)
    assert first.caller_slots and last.caller_slots
    assert not any(launch.caller_slots for launch in middle)


def test_only_stages_that_wait_on_memory_take_a_large_batch_in_slices(resnet):
    graph = network_of(sliced_shortcuts((56, 56)).model).pixel_graph
    launch_plan = launch_plan_of(graph, replace(H100, path=Path.MMA))
    assert len(launch_plan.launches(8)) == len(launch_plan.steps) < len(launch_plan.launches(256))
    assert not launch_plan_of(resnet).placement.segments


def test_shortcuts_stay_on_the_chip_once_the_batch_fills_the_gpu(resnet):
    launch_plan = launch_plan_of(resnet)
    chained = sum(len(chain.stages) - 1 for chain in launch_plan.placement.merged)
    assert chained >= 2 and len(launch_plan.launches(1024)) == len(launch_plan.steps) - chained
    assert len(launch_plan.launches(16)) == len(launch_plan.steps)
    assert not launch_plan_of(network_of(named_network("cifar10-vgg").model).graph).placement.merged


@pytest.mark.parametrize(("size", "taps"), [(4, [1, 16]), (56, [1, 1, 56 * 56])])
def test_threads_share_out_a_large_max_pool_in_a_stage_of_its_own(size, taps):
    b = Sketch()
    model = b.finish(b.max_pool(b.conv(b.stem(64, (56, 56)), 64), size))
    launch_plan = launch_plan_of(network_of(model).pixel_graph)
    assert [step.work.taps for step in launch_plan.steps[1:]] == taps
    assert size == 4 or launch_plan.tiles(Schedule.THROUGHPUT)[-1].team == 32


def test_a_stage_that_waits_on_memory_keeps_its_large_tile():
    launch_plan = launch_plan_of(network_of(named_network("cifar10-resnet14").model).graph)
    assert {launch.module for launch in launch_plan.launches(1024)[1:-1]} == {"throughput"}


def test_a_stage_off_wgmma_says_why():
    choice = launch_plan_of(network_of(dense_model(100_000)).graph).choices()[-1]
    assert choice.kernel.startswith("mma b1") and "shared memory" in choice.reason


def test_a_tensor_past_2_gib_is_refused():
    b = popcnn.Builder()
    model = b.build(b.binary_conv(b.input((1, 2**14, 2**14)), np.ones((1, 1, 3, 3)), padding=1))
    with pytest.raises(popcnn.ModelError, match="at most 2 GiB"):
        launch_plan_of(network_of(model).graph)
