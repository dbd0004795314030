"""Times detectors from `uint8` pixels on a GPU to boxes on the host, beside PyTorch fp16.

python -m benchmarks.gpu.detectors [--out FOLDER]

The photographs and Yolo-Fastest come from the folder that POPCNN_SHARED names. The pixels have the
network's own size, so PyTorch has nothing to resize.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import popcnn
from benchmarks import coco
from benchmarks.darknet import MOBILENET_YOLOV2, seeded, trained
from benchmarks.gpu.detector_peer import Peer
from benchmarks.gpu.detector_twin import Twin
from benchmarks.gpu.timing import gpu_milliseconds
from benchmarks.gpu.twin import as_graph, compile_ahead
from popcnn.graph.boxes import without_decoding
from popcnn.graph.network import Network
from popcnn.runtime.model import network_of
from popcnn.tables import format_table
from popcnn.vision import Detections, Detector

BATCHES, PRECISIONS = (1, 64), ("float32", "fp16")
THRESHOLD, IOU = 0.25, 0.45
SEEDED_CANDIDATES = 40  # for each image: seeded weights have no meaningful threshold
# The share of boxes that must have a twin. Halves move scores across the threshold and each other.
LEAST_AGREEMENT = {"float32": 0.98, "fp16": 0.8}
_SECONDS = 0.3


def wall_milliseconds(call: Callable[[], object]) -> float:
    """The median of calls that each wait for their results."""
    times, end = [], time.perf_counter() + _SECONDS
    while len(times) < 20 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[3:])


def photographs(shared: Path, model: popcnn.Model) -> np.ndarray:
    paths = [*sorted((shared / "data/darknet/photos").glob("*.jpg")), *coco.photographs(shared)]
    size = model.input_shapes[0][:0:-1]
    images = [np.asarray(Image.open(path).convert("RGB").resize(size)) for path in paths]
    return np.stack(list(itertools.islice(itertools.cycle(images), max(BATCHES))))


def as_rows(found: Sequence[Detections]) -> list[np.ndarray]:
    return [np.column_stack([each.boxes, each.scores, each.class_ids]) for each in found]


def check(what: str, found: list[np.ndarray], expected: list[np.ndarray], precision: str) -> float:
    """The share of the boxes, on both sides, that the other side has too."""
    matched = []
    for pair in zip(found, expected, strict=True):
        for ours, theirs in (pair, pair[::-1]):
            for row in ours:
                alike = theirs[(theirs[:, 5] == row[5]) & (abs(theirs[:, 4] - row[4]) < 0.03)]
                matched.append((coco.overlaps(row[:4], alike[:, :4]) > 0.9).any())
    if not matched or np.mean(matched) < LEAST_AGREEMENT[precision]:
        raise SystemExit(f"{what}: only {sum(matched)} of {len(matched)} boxes agree")
    return float(np.mean(matched))


def cases(shared: Path) -> dict[str, tuple[popcnn.Model, float | None]]:
    """Each with its threshold."""
    return {
        "yolo-fastest-1.1": (trained(shared, "yolo-fastest-1.1"), THRESHOLD),
        "mobilenet-yolov2": (seeded(MOBILENET_YOLOV2), None),
    }


def fill_caches(shared: Path, name: str, batch: int) -> None:
    model, _ = cases(shared)[name]
    channels, height, width = model.input_shapes[0]
    pixels = torch.zeros(batch, height, width, channels, dtype=torch.uint8, device="cuda")
    Twin(model, "cuda", torch.float16, torch.channels_last).compiled().raw_boxes(pixels)


def time_peer(twins: list[Twin], x: torch.Tensor, threshold: float, expected: list) -> dict:
    """In the form, and with the suppression, that are quickest. The first twin is compiled too."""
    twins = [*twins, twins[0].compiled()]
    inputs = {twin: twin.normalize(x) for twin in twins}
    network = {t: gpu_milliseconds(as_graph(t.network, inputs[t]), rounds=1) for t in twins}
    twin = min(network, key=network.get)
    peer = Peer(twin, x, threshold, IOU)
    ways, stream = peer.ways(), torch.cuda.current_stream()
    agreement = [check(f"PyTorch, {way}", ways[way](), expected, "fp16") for way in ways]
    times = {way: wall_milliseconds(detect) for way, detect in ways.items()}
    return {
        "torch": min(times.values()),
        "torch_replay": wall_milliseconds(lambda: (peer.replay(), stream.synchronize())),
        "torch_network": network[twin],
        "torch_forms": [*network.values()],
        "torch_ways": times,
        "torch_top_k": peer.count,
        "torch_agreement": min(agreement),
    }


def compile_popcnn(model: popcnn.Model, precision: str) -> tuple[Detector, popcnn.Engine]:
    """The engine has the detector's network kernels, and no others."""
    detector = Detector(model, iou=IOU, distance_iou=False, device="cuda", precision=precision)
    network = popcnn.Model(Network(without_decoding(network_of(model))[0]))
    return detector, network.compile("cuda", precision=precision)


def time_popcnn(
    detector: Detector, engine: popcnn.Engine, x: torch.Tensor, threshold: float
) -> tuple[float, float]:
    floats = (x.permute(0, 3, 1, 2) / 255).contiguous()
    out = engine(floats)
    whole = wall_milliseconds(lambda: detector(x, threshold=threshold))
    return whole, gpu_milliseconds(lambda: engine(floats, out=out), rounds=1)


def measure(
    name: str, model: popcnn.Model, compiled: dict, pixels: np.ndarray, threshold: float | None
) -> list[dict]:
    on_gpu = torch.from_numpy(pixels).cuda()
    layouts = (torch.channels_last, torch.contiguous_format)
    twins = [Twin(model, "cuda", torch.float16, layout) for layout in layouts]
    scores = twins[0].scores(twins[0].raw_boxes(on_gpu).float()).flatten(1)
    rows = []
    for batch in BATCHES:
        x = on_gpu[:batch]
        level = threshold or float(scores[:batch].flatten().topk(SEEDED_CANDIDATES * batch)[0][-1])
        expected = as_rows(compiled["float32"][0](x, threshold=level))
        if batch == 1:
            reference = Detector(
                model, threshold=level, iou=IOU, distance_iou=False, device="reference"
            )
            check(f"{name} and the reference", expected, as_rows(reference(pixels[:1])), "float32")
        row = {"network": name, "batch": batch, "threshold": level}
        row["candidates"] = float((scores[:batch] > level).sum()) / batch
        row["boxes"] = sum(map(len, expected)) / batch
        row |= time_peer(twins, x, level, expected)
        for precision, (detector, engine) in compiled.items():
            found = as_rows(detector(x, threshold=level))
            row[f"{precision}_agreement"] = check(
                f"{name}, {precision}", found, expected, precision
            )
            row[precision], row[f"{precision}_network"] = time_popcnn(detector, engine, x, level)
            row[f"{precision}_speedup"] = row["torch"] / row[precision]
        rows.append(row)
    return rows


def report(rows: list[dict]) -> str:
    whole = ("torch", "torch_replay", *PRECISIONS)
    columns = {"network": "s", "batch": "d", "candidates": ".0f", "boxes": ".0f"}
    columns |= dict.fromkeys(whole, ".3f") | {f"{p}_speedup": ".2f" for p in PRECISIONS}
    columns |= {f"{side}_network": ".3f" for side in ("torch", *PRECISIONS)}
    cells = [[format(row[column], form) for column, form in columns.items()] for row in rows]
    return format_table([list(columns), *cells], "<" + ">" * (len(columns) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="for gpu_detectors.json")
    arguments = parser.parse_args()
    shared = Path(os.environ.get("POPCNN_SHARED") or Path(__file__).parents[3] / "shared")
    if not shared.is_dir():
        parser.error(f"there is no test data at {shared}. POPCNN_SHARED names another place")
    models = cases(shared)
    compile_ahead(fill_caches, [(shared, name, batch) for name in models for batch in BATCHES])
    with ThreadPoolExecutor() as pool:  # NVRTC releases the interpreter's lock
        jobs = {
            name: {
                precision: pool.submit(compile_popcnn, model, precision) for precision in PRECISIONS
            }
            for name, (model, _) in models.items()
        }

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": []}
    print(
        f"{results['device']}, PyTorch {results['torch']}. Milliseconds by the clock, from pixels "
        f"to boxes.\ntorch_replay leaves out suppression and the copy to the host. Each _network "
        f"is the GPU time of the layers alone.\n"
    )
    for name, (model, threshold) in models.items():
        compiled = {precision: job.result() for precision, job in jobs[name].items()}
        rows = measure(name, model, compiled, photographs(shared, model), threshold)
        print(report(rows), end="\n\n", flush=True)
        results["rows"] += rows
        (arguments.out / "gpu_detectors.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
