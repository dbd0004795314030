from popcnn.backends.cuda.blueprint import Blueprint
from popcnn.backends.cuda.filters import runs_binary
from popcnn.backends.cuda.target import Path, Target
from popcnn.passes import optimize
from popcnn.plan.fusion import make_plan

H100 = Target(90, 132, 232_448, Path.WGMMA)
A100 = Target(80, 108, 166_912, Path.MMA)


def blueprint_of(graph, target=H100):
    return Blueprint(make_plan(optimize(graph, runs_binary)), target)
