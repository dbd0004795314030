"""Decoding alone: Pillow turns each file of a folder into the demo model's pixels, on every core.

It does not look at orientation, or send any pixels back. `bulk.py` times it.
"""

import io
import multiprocessing
import os
import sys

from PIL import Image

SIZE = (28, 28)


def decode(path):
    with io.FileIO(path) as file:  # quicker than letting Pillow read it piece by piece
        image = Image.open(io.BytesIO(file.readall()), formats=("JPEG", "PNG"))
    grey = image if image.mode == "L" else image.convert("L")
    (grey if grey.size == SIZE else grey.resize(SIZE, Image.Resampling.BILINEAR)).tobytes()


if __name__ == "__main__":
    Image.preinit()
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        # The order in which they were written is the quickest to read.
        paths = sorted(entry.path for entry in os.scandir(sys.argv[1]))
        for _ in pool.imap_unordered(decode, paths, chunksize=256):
            pass
