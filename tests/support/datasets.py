"""Small data sets in each kind of file. A picture's brightness tells its class."""

import gzip

import numpy as np
from PIL import Image


def shaded(count, shape=(8, 8), classes=3, seed=0):
    numbers = np.arange(count) % classes
    noise = np.random.default_rng(seed).integers(0, 40, (count, *shape))
    return (noise.T + numbers * (200 // classes)).T.astype(np.uint8), numbers


def write_npz(path, **changes):
    """A change to None leaves that array out."""
    keys = ("x_train", "y_train", "x_test", "y_test")
    arrays = dict(zip(keys, (*shaded(48), *shaded(12, seed=1)), strict=True)) | changes
    np.savez(path, **{key: array for key, array in arrays.items() if array is not None})
    return path


def write_idx(path, array):
    lengths = np.array(array.shape, ">u4").tobytes()
    content = bytes([0, 0, 8, array.ndim]) + lengths + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_folders(root, pixels, classes, names):
    for index, (picture, number) in enumerate(zip(pixels, classes, strict=True)):
        (root / names[number]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(root / names[number] / f"{index:04}.png")
    return root
