"""A step of integer training beside PyTorch's best, and the activations that each saves.

    python -m benchmarks.integer.speed --device cpu [--threads 1 2]
    python -m benchmarks.integer.speed --device cuda [--compile]

The peer is float32 on the CPU, and bf16 autocast in a CUDA graph on a GPU. It is handed a ready
batch, while popcnn's times include choosing, moving and mirroring the images.
"""

from __future__ import annotations

import argparse
import functools
import time
import traceback
from collections.abc import Callable

import torch

from benchmarks.cpu_peers.timing import least_seconds, table_row
from benchmarks.integer import trainers as integer_trainers
from benchmarks.integer.memory import saved_by_popcnn, saved_by_pytorch
from benchmarks.integer.twin import Twin, centred, replaying
from popcnn import integer

MODES = ("exact", "lagging")
_CLASSES = 10
_ENDLESS = 10**6  # steps
_CPU_STEPS, _GPU_STEPS = 3, 160  # in a timed call
_ROUNDS = 5

Networks = dict[str, integer.Network]  # by their input shapes
Times = dict[str, dict[str, float]]  # a step's seconds, by input shape and then by form


def main() -> None:
    options = _parse_options()
    networks = {
        shape: integer.build(options.net, _CLASSES, [int(length) for length in shape.split(",")])
        for shape in options.input_shape
    }
    print(f"{options.net} at batch {options.batch}, PyTorch {torch.__version__}", flush=True)
    if options.device == "cpu":
        for threads in options.threads:
            _report(_cpu_times(networks, options, threads))
    else:
        _report(_gpu_times(networks, options))
    for shape, network in networks.items():
        peer = saved_by_pytorch(network, options.batch)
        for mode in MODES:
            ours = saved_by_popcnn(_trainer(network, options, mode))
            sizes = f"{ours / 1e6:.1f} MB, {ours / peer:.0%} of float32's {peer / 1e6:.1f} MB"
            print(f"{shape}, {mode}: saved activations take {sizes}")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--net", default="resnet20")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--input-shape", nargs="+", default=["1,28,28", "3,32,32"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--compile", action="store_true", help="also times torch.compile, on a GPU")
    parser.add_argument("--check-batch", type=int, default=4, help="of the reference, or 0")
    return parser.parse_args()


def _trainer(
    network: integer.Network, options: argparse.Namespace, mode: str, threads: int | None = None
) -> integer.Trainer:
    batch, images = options.batch, _GPU_STEPS * options.batch
    return integer_trainers.trainer(
        network, options.device, _ENDLESS, batch, images, threads, exponents=mode
    )


def _checked_trainer(
    network: integer.Network, options: argparse.Namespace, mode: str, threads: int | None = None
) -> integer.Trainer:
    if batch := options.check_batch:
        sizes = {"steps": 2, "batch": batch, "images": 2 * batch}
        integer_trainers.assert_matches_reference(
            network, options.device, threads, exponents=mode, **sizes
        )
    trainer = _trainer(network, options, mode, threads)
    trainer.train(4)
    return trainer


def _peer_step(
    network: integer.Network,
    options: argparse.Namespace,
    layout: torch.memory_format,
    compiles=False,
) -> Callable[[], None]:
    device, on_gpu = options.device, options.device == "cuda"
    twin = Twin(network, 0).to(device, memory_format=layout)
    optimiser = twin.optimiser(integer.Recipe(1), 0.01)
    pixels = torch.randint(256, (options.batch, *network.input.shape), dtype=torch.uint8)
    x = centred(pixels, layout).to(device, torch.bfloat16 if on_gpu else torch.float32)
    classes = torch.randint(_CLASSES, (options.batch,), device=device)

    def loss(x: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(twin(x), classes)

    forward = torch.compile(loss, dynamic=False) if compiles else loss

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            found = forward(x, classes)
        found.backward()
        optimiser.step()

    return step


def _repeat(step: Callable[[], None], count: int) -> None:
    for _ in range(count):
        step()


def _cpu_times(networks: Networks, options: argparse.Namespace, threads: int) -> Times:
    torch.set_num_threads(threads)
    layouts = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}
    times = {}
    for shape, network in networks.items():
        trainers = {mode: _checked_trainer(network, options, mode, threads) for mode in MODES}
        calls = {mode: functools.partial(x.train, _CPU_STEPS) for mode, x in trainers.items()}
        for name, layout in layouts.items():
            step = _peer_step(network, options, layout)
            calls[f"float32, {name}"] = functools.partial(_repeat, step, _CPU_STEPS)
        times[shape] = {form: x / _CPU_STEPS for form, x in least_seconds(calls, _ROUNDS).items()}
    print(trainers[MODES[0]].device)
    return times


def _gpu_times(networks: Networks, options: argparse.Namespace) -> Times:
    """Each time is printed as it comes, and one form's failure spares the others."""
    print(torch.cuda.get_device_name())
    torch.backends.cudnn.benchmark = True
    times: Times = {shape: {} for shape in networks}
    for form in [*MODES, "bf16", *["bf16, compiled"] * options.compile]:
        for shape, network in networks.items():
            try:
                times[shape][form] = _gpu_seconds(_gpu_call(network, options, form)) / _GPU_STEPS
                print(f"{shape}, {form}: {times[shape][form] * 1e3:.3f} ms", flush=True)
            except Exception:
                traceback.print_exc()
                print(f"{shape}, {form}: FAILED", flush=True)
    return times


def _gpu_call(network: integer.Network, options: argparse.Namespace, form: str) -> Callable:
    if form in MODES:
        return functools.partial(_checked_trainer(network, options, form).train, _GPU_STEPS)
    step = _peer_step(network, options, torch.channels_last, form.endswith("compiled"))
    return functools.partial(_repeat, replaying(step), _GPU_STEPS)


def _gpu_seconds(call: Callable[[], object]) -> float:
    """The least time on the wall, until the GPU is done."""
    seconds = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _report(times: Times) -> None:
    headings = ("Input", "Form", "Milliseconds a step", "Over PyTorch's best")
    print("", table_row(headings), table_row(["---"] * len(headings)), sep="\n")
    for shape, row in times.items():
        best = min((row[form] for form in row if form not in MODES), default=float("nan"))
        for form, seconds in row.items():
            print(table_row([shape, form, f"{seconds * 1e3:.4g}", f"{best / seconds:.2f}x"]))
    print(flush=True)


if __name__ == "__main__":
    main()
