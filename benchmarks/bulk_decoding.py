"""Decoding alone: Pillow turns each file of a folder into a model's pixels, on every core.

python bulk_decoding.py FOLDER MODE SIDE

It does not look at orientation, or send any pixels back. It prints how many files a second it
decodes after the first tenth.
"""

import functools
import io
import multiprocessing
import os
import sys
import time

from PIL import Image


def decode(mode, size, path):
    with io.FileIO(path) as file:  # quicker than letting Pillow read it piece by piece
        image = Image.open(io.BytesIO(file.readall()), formats=("JPEG", "PNG"))
    image = image if image.mode == mode else image.convert(mode)
    (image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)).tobytes()


if __name__ == "__main__":
    folder, mode, side = sys.argv[1:]
    Image.preinit()
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        # The order in which they were written is the quickest to read.
        paths = sorted(entry.path for entry in os.scandir(folder))
        work, tenth = functools.partial(decode, mode, (int(side), int(side))), len(paths) // 10
        share = max(min(len(paths) // (100 * cores), 256), 1)  # so that all end together
        for done, _ in enumerate(pool.imap_unordered(work, paths, share)):
            if done == tenth:
                start = time.perf_counter()
    print((len(paths) - tenth) / (time.perf_counter() - start))
