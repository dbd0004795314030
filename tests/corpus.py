"""Records what popcnn computes and generates for many models, so that a change can be compared.

    python -m tests.corpus record before.json [--models REGEX] [--paths REGEX] [--no-cubins]
    python -m tests.corpus compare before.json after.json

Each entry is named "model / path / input", and holds hashes of the outputs and of the machine code,
and the summary. Machine code has no names or comments, so moving or renaming source keeps it.
Without a GPU, the CUDA paths have all but their outputs.
"""

import argparse
import dataclasses
import functools
import hashlib
import io
import json
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from elftools.elf.elffile import ELFFile

import popcnn
from benchmarks import darknet
from benchmarks.networks import MEAN, NAMES, SCALE, named_network
from popcnn.backends.cache import cache_folder
from popcnn.backends.cuda.codegen.target import Path as CudaPath
from popcnn.backends.cuda.driver import gpu_count
from popcnn.backends.cuda.runtime.compiler import compile_cubin
from popcnn.plan.summary import summarize
from popcnn.runtime.model import network_of
from tests.backends.cuda.launch_plans import H100, launch_plan_of
from tests.integer import cases as training
from tests.support import EXACT_CASES, FLOAT_CASES, HAND_MADE, Case
from tests.support.random_graphs import random_graph
from tests.support.random_networks import random_sbnn
from tests.support.random_number_graphs import random_number_graph

SHARED = Path(os.environ.get("POPCNN_SHARED") or Path(__file__).parents[2] / "shared")
CPU_PATHS = ("avx512", "avx2", "neon", "generic")
CUDA_PATHS = ("wgmma", "mma", "xor", "int8", "popc")
ZOO = ("reactnet-tiny", "reactnet-small", "reactnet-a", "bireal18", "quicknet")
BATCH = 3


def six_network(name):
    return named_network(name).model.with_preprocessing(mean=MEAN, scale=SCALE)


def zoo_network(name):
    import torch

    from benchmarks.modern_networks import binary_module

    shape = (3, 64, 64)
    model = popcnn.from_torch(binary_module(name, shape), torch.zeros(1, *shape))
    return model.with_preprocessing(mean=128, scale=1 / 64)


def seeded_detector(name):
    return darknet.seeded(darknet.shared_cfg(SHARED, name), input_shape=(3, 96, 128))


def quantized(make):
    model = make()
    return popcnn.quantize(model, Case(model).pixels(2), device="reference", max_noise=1).model


def real_networks():
    makers = {name: functools.partial(six_network, name) for name in NAMES}
    makers |= {name: functools.partial(zoo_network, name) for name in ZOO}
    for path in sorted(SHARED.glob("data/*/*.onnx*")):
        makers[path.name] = functools.partial(popcnn.load, path)
    for path in sorted(Path(__file__).parent.glob("graph/samples/version[123].popcnn")):
        makers[path.name] = functools.partial(popcnn.load, path)
    makers |= {name: functools.partial(darknet.trained, SHARED, name) for name in darknet.TRAINED}
    for name in ("tiny-yolo_xnor", "yolov3-tiny", "yolov4-tiny"):
        makers[name] = functools.partial(seeded_detector, name)
    for name in ("yolov4-tiny", "yoloface-500k-v2"):
        makers[f"{name}-int8"] = functools.partial(quantized, makers[name])
    return makers


def small_graphs():
    makers = HAND_MADE | FLOAT_CASES | EXACT_CASES
    for make in (random_sbnn, random_graph, random_number_graph):
        makers |= {f"{make.__name__}{seed}": functools.partial(make, seed) for seed in range(10)}
    return {name: lambda make=make: make().model for name, make in makers.items()}


REAL, SMALL = real_networks(), small_graphs()
TRAINED = {f"training-{name}": make for name, make in training.NETWORKS.items()}


def digest(*parts):
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:16]


def digest_of_arrays(arrays):
    """NaNs differ in bits that mean nothing."""
    arrays = arrays if isinstance(arrays, tuple) else (arrays,)
    plain = [np.where(np.isnan(y), np.nan, y) if y.dtype.kind == "f" else y for y in arrays]
    return digest(*(f"{y.dtype}{y.shape}".encode() + y.tobytes() for y in plain))


def digest_of_code(objects):
    """Of the instructions and constants in ELF files, whatever their order."""
    sections = (each for code in objects for each in ELFFile(io.BytesIO(code)).iter_sections())
    wanted = re.compile(r"\.l?(text|rodata)")
    return digest(*sorted(each.data() for each in sections if wanted.match(each.name)))


def with_its_code(run, **variables):
    """What `run()` gives, and the code that it took from the kernel cache or put there."""
    with (
        tempfile.TemporaryDirectory() as dump,
        mock.patch.dict(os.environ, variables, POPCNN_DUMP=dump),
    ):
        result = run()
        entries = [next(cache_folder().glob(f"{path.stem}*")) for path in Path(dump).iterdir()]
    contents = (entry.read_bytes() for entry in entries)
    return result, digest_of_code(code[code.index(b"\x7fELF") :] for code in contents)


def rows_of(summary):
    return [" | ".join(map(str, stage.values())) for stage in summary.as_dict()["stages"]]


def on_cpu(model, inputs, path):
    def run():
        engine = model.compile("cpu", 2)
        return engine(*inputs), engine.summary(pixels=inputs[0].dtype == np.uint8)

    (outputs, summary), code = with_its_code(run, POPCNN_ISA=path)
    return {"outputs": digest_of_arrays(outputs), "summary": rows_of(summary), "code": code}


def on_cuda(model, inputs, path, cubins):
    network = network_of(model)
    graph = network.pixel_graph if inputs[0].dtype == np.uint8 else network.graph
    path, _, precision = path.partition("-")
    target = dataclasses.replace(H100, path=CudaPath(path), fp16=bool(precision))
    launch_plan = launch_plan_of(graph, target)
    launches = [
        (launch.blocks, launch.threads, launch.shared_bytes, launch.images)
        for batch in (1, 37, 1024)
        for launch in launch_plan.launches(batch)
    ]
    entry = {
        "summary": rows_of(summarize(launch_plan.plan, "", launch_plan.choices())),
        "launches": digest(repr(launches).encode(), launch_plan.constants),
    }
    if cubins:
        units = [
            unit for schedule in launch_plan.schedules for unit in launch_plan.write_units(schedule)
        ]
        entry["code"] = digest_of_code(compile_cubin(unit, target) for unit in units)
    if gpu_count():
        with mock.patch.dict(os.environ, POPCNN_CUDA_PATH=path):
            engine = model.compile("cuda", precision=precision or "float32")
            entry["outputs"] = digest_of_arrays(engine(*inputs))
    return entry


def entries_of_model(name, cubins):
    """Small graphs take the slower paths in turn, and so does a model's second form of input."""
    model, turn = (REAL | SMALL)[name](), sum(name.encode())
    *others, first = Case(model).inputs(BATCH)
    if name in REAL:
        cuda_paths = ["wgmma", *([*CUDA_PATHS[1:]] if name == "cifar10-vgg" else [])]
        cuda_paths += ["wgmma-fp16"] if name == "yolov3-tiny" else []
    else:
        cuda_paths, others = [CUDA_PATHS[turn % len(CUDA_PATHS)]], others[: turn % 2]
    runs = [(first, path) for path in ("reference", *CPU_PATHS, *cuda_paths)]
    runs += [(inputs, CPU_PATHS[turn // 2 % len(CPU_PATHS)]) for inputs in others]
    runs += [(inputs, cuda_paths[0]) for inputs in others if name in SMALL]
    for inputs, path in runs:
        if path == "reference":
            record = functools.partial(on_reference, model, inputs)
        elif path in CPU_PATHS:
            record = functools.partial(on_cpu, model, inputs, path)
        else:
            record = functools.partial(on_cuda, model, inputs, path, cubins)
        yield f"{name} / {path} / {inputs[0].dtype}", record


def on_reference(model, inputs):
    return {"outputs": digest_of_arrays(model.compile("reference")(*inputs))}


def entries_of_training(name):
    def record(device, **variables):
        def run():
            options = training.EVERY_OPTION if sum(name.encode()) % 2 else {}
            trainer = training.trainer(TRAINED[name](), device, steps=3, threads=2, **options)
            trainer.train()
            return tuple(value for _, value in sorted(trainer.state().items()))

        state, code = with_its_code(run, **variables)
        return {"outputs": digest_of_arrays(state), "code": code}

    for path in CPU_PATHS:
        yield f"{name} / {path} / uint8", functools.partial(record, "cpu", POPCNN_ISA=path)
    if gpu_count():
        yield f"{name} / wgmma / uint8", functools.partial(record, "cuda")


def record_one(name, models, paths, cubins):
    if not re.search(models, name):
        return {}
    entries = entries_of_training(name) if name in TRAINED else entries_of_model(name, cubins)
    return {key: record() for key, record in entries if re.search(paths, key.split(" / ")[1])}


def record(arguments):
    options = {"models": arguments.models, "paths": arguments.paths, "cubins": arguments.cubins}
    entries = {}
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        job = functools.partial(record_one, **options)
        for part in pool.imap_unordered(job, [*REAL, *TRAINED, *SMALL]):
            entries |= part
    arguments.file.write_text(json.dumps(entries, indent=1, sort_keys=True))


def compare(arguments):
    """Only what both records hold."""
    before, after = (json.loads(path.read_text()) for path in arguments.files)
    shared, differing = sorted(before.keys() & after.keys()), 0
    for key in shared:
        old, new = before[key], after[key]
        if changed := [field for field in old if old[field] != new.get(field, old[field])]:
            differing += 1
            print(f"{key}: {', '.join(changed)}")
        if "summary" in changed:
            print(
                *(f"    - {row}" for row in old["summary"] if row not in new["summary"]), sep="\n"
            )
            print(
                *(f"    + {row}" for row in new["summary"] if row not in old["summary"]), sep="\n"
            )
    print(f"{differing} of {len(shared)} entries differ")
    return int(differing > 0 or not shared)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("file", type=Path)
    recording.add_argument("--models", default="", help="a regular expression")
    recording.add_argument("--paths", default="", help="likewise")
    recording.add_argument("--no-cubins", dest="cubins", action="store_false", help="is quicker")
    recording.add_argument("--jobs", type=int, default=1)
    recording.set_defaults(run=record)
    comparing.add_argument("files", type=Path, nargs=2)
    comparing.set_defaults(run=compare)
    arguments = parser.parse_args()
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
