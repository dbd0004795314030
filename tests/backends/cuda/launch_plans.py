from popcnn.backends.cuda.codegen.launch_plan import LaunchPlan, plan_for_gpu
from popcnn.backends.cuda.codegen.target import Path, Target
from tests.support.cases import Case
from tests.support.hand_made import Sketch

H100 = Target(90, 132, 232_448, Path.WGMMA, 50 * 2**20)
A100 = Target(80, 108, 166_912, Path.MMA)


def launch_plan_of(graph, target=H100, forced=None):
    return LaunchPlan(plan_for_gpu(graph, target), target, forced)


def sliced_shortcuts(extent):
    """Two runs of stages that wait on float shortcuts, and a tensor that outlives both."""
    b = Sketch()
    x = early = b.mixed_affine(b.conv(b.input((3, *extent)), 64))
    for block in range(8):
        x = b.add(b.mixed_affine(b.conv(b.sign(x), 64)), x)
        x = b.max_pool(x, (2, 1)) if block == 3 else x
    return Case(b.finish(b.dense(b.sign(x), 10), b.max_pool(early, 3, stride=2)))
