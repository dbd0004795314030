from popcnn.backends.cuda.blueprint import Blueprint, plan_for_gpu
from popcnn.backends.cuda.target import Path, Target

H100 = Target(90, 132, 232_448, Path.WGMMA)
A100 = Target(80, 108, 166_912, Path.MMA)


def blueprint_of(graph, target=H100):
    return Blueprint(plan_for_gpu(graph), target)
