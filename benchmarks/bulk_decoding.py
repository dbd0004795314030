"""Decoding alone: Pillow turns each file of a folder into the demo model's pixels, on every core.

It does not sort, look at orientation, or send any pixels back. `bulk.py` times it.
"""

import multiprocessing
import os
import sys

import numpy as np
from PIL import Image

SIZE = (28, 28)


def decode(path):
    with Image.open(path, formats=("JPEG", "PNG")) as picture:
        grey = picture if picture.mode == "L" else picture.convert("L")
        np.asarray(grey if grey.size == SIZE else grey.resize(SIZE, Image.Resampling.BILINEAR))


if __name__ == "__main__":
    Image.preinit()
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        paths = (entry.path for entry in os.scandir(sys.argv[1]))
        for _ in pool.imap_unordered(decode, paths, chunksize=256):
            pass
