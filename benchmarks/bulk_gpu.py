"""How much of a GPU's speed arrives from NumPy arrays and from a folder of JPEGs.

python -m benchmarks.bulk_gpu PHOTOS [--only arrays files memory]

PHOTOS is a folder of JPEGs, which are linked to as often as needed. The network is binary
imagenet-resnet18, with the antialiased resize.
"""

import argparse
import contextlib
import csv
import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from cuda.bindings import driver as cuda
from PIL import Image

import popcnn
from benchmarks.bulk import decoding_command, megabytes
from benchmarks.networks import MEAN, SCALE, named_network
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import open_gpu
from popcnn.bulk.inputs import Chunk
from popcnn.bulk.job import Job
from popcnn.bulk.rows import RowFormat
from popcnn.timing import median_seconds
from popcnn.vision import read_picture

BATCHES = (256, 1024, 4096)
DISTINCT = 61  # images in a batch


def report_arrays(network):
    gpu, engine = open_gpu(0), network.model.compile("cuda")
    images = network.pixels(DISTINCT)
    expected = np.concatenate([engine(image[None]) for image in images])
    np.testing.assert_array_equal(expected[:1], network.model.compile("reference")(images[:1]))
    for batch in BATCHES:
        order = np.arange(batch) % DISTINCT
        # Together they overflow the host's caches.
        arrays = [images[order] for _ in range(max(BATCHES) // batch)]
        with gpu:
            pinned = gpu.allocate_pinned(engine, arrays[0].nbytes).reshape(arrays[0].shape)
            pinned[...] = arrays[0]
            bus = bus_seconds(gpu, pinned)
        print(f"batch {batch:,}: the bus alone {batch / bus:,.0f} a second")
        for name, inputs in (("NumPy", arrays), ("pinned", [pinned])):
            np.testing.assert_array_equal(engine(inputs[0]), expected[order])
            turns = itertools.cycle(inputs)
            seconds = median_seconds(lambda turns=turns: engine(next(turns)))
            print(f"  {name}: {batch / seconds:,.0f} a second, {bus / seconds:.0%} of the bus")


def bus_seconds(gpu, pinned):
    address = gpu.allocate(pinned, pinned.nbytes)
    return median_seconds(lambda: checked(cuda.cuMemcpyHtoD(address, pinned, pinned.nbytes)))


def report_pixels(model, photos):
    """How far the GPU's pixels are from Pillow's, seen through a network that gives its input."""
    b = popcnn.Builder()
    echo = b.build(b.affine(b.input(model.input_shapes[0])))
    job = Job(echo.with_preprocessing(scale=1, resize="stretch"), None, "cuda", decoder="gpu")
    errors = []
    for photo in photos:
        (batch,) = job.reader.read(Chunk((str(photo),)))
        pixels = job.runner(batch.inputs).arrays[0][0].transpose(1, 2, 0)
        errors.append(np.abs(pixels - read_picture(photo, model)))
    print(
        f"the GPU's pixels differ by {np.mean(errors):.2f} on average, {np.max(errors):.0f} at most"
    )
    assert np.mean(errors) < 1


@functools.cache
def expected_scores(model, photos, decoder):
    """From one photo at a time."""
    if decoder == "pillow":
        engine = model.compile("cuda")
        return [float(engine(read_picture(photo, model)[None]).max()) for photo in photos]
    job = Job(model, RowFormat("json", has_boxes=False), "cuda", decoder="gpu")
    return [json.loads(job(Chunk((str(photo),))).text)["score"] for photo in photos]


def linked_folder(root, photos, count):
    folder = Path(tempfile.mkdtemp(dir=root))
    originals = [shutil.copy(photo, root) for photo in photos]  # a link stays on one file system
    for number, original in zip(range(count), itertools.cycle(originals)):
        os.link(original, f"{folder}/{number:07}.jpg")
    return folder


def thumbnails(root, photos):
    (folder := root / "thumbnails").mkdir()
    for photo in photos:
        Image.open(photo).resize((160, 120)).save(folder / f"small-{photo.name}")
    return tuple(sorted(folder.iterdir()))


def watch_run(folder, flags, scores, sample, interval):
    """Runs the command, and checks its rows. Gives (share of rows written, sample) as it ran."""
    root, samples = folder.parent, []
    output = root / "results.csv"
    command = [sys.executable, "-m", "popcnn", "run", root / "model.popcnn", folder, *flags]
    process = psutil.Popen([*command, "--device=cuda", f"--output={output}"])
    while process.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            size = (output if output.exists() else Path(f"{output}.partial")).stat().st_size
            samples.append((size, sample(process)))
        time.sleep(interval)
    assert process.returncode == 0
    with output.open() as file:
        starts = (line.partition('"')[0] for line in file)  # the outputs would take long to read
        found = [float(row["score"]) for row in csv.DictReader(starts)]
    np.testing.assert_array_equal(found, np.resize(scores, sum(1 for _ in folder.iterdir())))
    whole = output.stat().st_size
    output.unlink()
    return [(size / whole, value) for size, value in samples]


def report_files(root, model, photos, counts):
    folders = {decoder: linked_folder(root, photos, count) for decoder, count in counts.items()}
    peer = float(subprocess.check_output(decoding_command(folders["pillow"], "RGB", 224)))
    print(f"Pillow alone: {peer:,.0f} a second")
    for decoder, folder in folders.items():
        flags = [f"--decoder={decoder}"]
        scores, began = expected_scores(model, photos, decoder), time.time()
        samples = watch_run(folder, flags, scores, lambda _: time.time(), 0.005)
        first, start = next(sample for sample in samples if sample[0] >= 0.1)
        end = next(when for share, when in samples if share == 1)
        rate = (1 - first) * counts[decoder] / (end - start)
        print(
            f"popcnn run {' '.join(flags)}: {rate:,.0f} a second, {rate / peer:.2f}x. "
            f"The whole command takes {samples[-1][1] - began:.1f} s for {counts[decoder]:,} files"
        )


def report_memory(root, model, photos, count):
    """Pillow gets thumbnails, or it would take minutes."""

    def both(process):
        with open_gpu(0):
            return megabytes(process), (idle - checked(cuda.cuMemGetInfo())) / 1e6

    for decoder, images in (("gpu", photos), ("pillow", thumbnails(root, photos))):
        folder, scores = linked_folder(root, images, count), expected_scores(model, images, decoder)
        with open_gpu(0):
            idle = open_gpu(0).free_bytes()
        samples = watch_run(folder, [f"--decoder={decoder}"], scores, both, 0.2)
        early, late = (np.max([x for share, x in samples if share <= end], 0) for end in (0.2, 1))
        print(
            f"--decoder {decoder}, peak over a fifth and over all of {count:,} files: "
            f"host {early[0]:,.0f} and {late[0]:,.0f} MB, GPU {early[1]:,.0f} and {late[1]:,.0f} MB"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parts = ["arrays", "files", "memory"]
    parser.add_argument("--only", choices=parts, nargs="*", default=parts)
    parser.add_argument("--pillow-files", type=int, default=6_000)
    parser.add_argument("--gpu-files", type=int, default=40_000)
    parser.add_argument("--memory-files", type=int, default=100_000)
    options = parser.parse_args()
    network, photos = (
        named_network("imagenet-resnet18"),
        tuple(sorted(options.photos.glob("*.jpg"))),
    )
    model = network.model.with_preprocessing(mean=MEAN, scale=SCALE, resize="stretch")
    print(f"{model.compile('cuda')}, {len(os.sched_getaffinity(0))} cores")
    if "arrays" in options.only:
        report_arrays(network)
    report_pixels(model, photos)
    with tempfile.TemporaryDirectory() as scratch:
        model.save((root := Path(scratch)) / "model.popcnn")
        if "files" in options.only:
            counts = {"pillow": options.pillow_files, "gpu": options.gpu_files}
            report_files(root, model, photos, counts)
        if "memory" in options.only:
            report_memory(root, model, photos, options.memory_files)


if __name__ == "__main__":
    main()
