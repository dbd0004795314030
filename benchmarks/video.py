"""The peak memory of `popcnn run --draw` after each minute of a long video. It needs Linux.

python -m benchmarks.video [--minutes N] [MODEL [FLAG...]]
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from popcnn.demo.samples import MODEL, read_samples
from popcnn.vision import VideoWriter

SIZE, RATE = (640, 360), 30


def make_video(path, frames):
    """The demo's images, each for a second, as they slide sideways."""
    samples = read_samples()[0]
    with VideoWriter(path) as writer:
        for number in range(frames):
            if number % RATE == 0:
                sample = Image.fromarray(samples[number // RATE % len(samples), ..., 0])
                pixels = np.asarray(sample.resize(SIZE).convert("RGB"))
            writer.write(np.roll(pixels, number % RATE, axis=1), number / RATE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("model", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        video, frames = Path(folder, "long.mp4"), (options.minutes * 60 + 1) * RATE
        make_video(video, frames)
        command = [sys.executable, "-m", "popcnn", "run", *(options.model or [MODEL]), video]
        command += ["--json", "--draw", Path(folder, "drawn.mp4")]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
            for rows, _ in enumerate(run.stdout, 1):
                if rows % (60 * RATE) == 0:
                    status = Path(f"/proc/{run.pid}/status").read_text()
                    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
                    print(f"minute {rows // (60 * RATE)}: {peak / 1e6:.1f} MB", flush=True)
        if run.returncode or rows != frames:
            sys.exit(f"the run failed after {rows} of {frames} frames")


if __name__ == "__main__":
    main()
