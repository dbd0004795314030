"""Small data sets in each kind of file. An image's brightness tells its class."""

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


def write_cifar(folder, names=None):
    """Two training files of 20 images and a test file of 10. Returns all that they hold."""
    pixels, classes = shaded(50, (32, 32, 3), 10)
    records = [
        bytes([number]) + b"".join(image[:, :, channel].tobytes() for channel in range(3))
        for image, number in zip(pixels, classes.tolist(), strict=True)
    ]
    folder.mkdir(exist_ok=True)
    for index, name in enumerate(["data_batch_1", "data_batch_2", "test_batch"]):
        (folder / f"{name}.bin").write_bytes(b"".join(records[20 * index :][:20]))
    if names:
        (folder / "batches.meta.txt").write_text("\n".join(names) + "\n\n")
    return pixels, classes


def write_folders(root, pixels, classes, names):
    for index, (image, number) in enumerate(zip(pixels, classes, strict=True)):
        (root / names[number]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[number] / f"{index:04}.png")
    return root


def write_tree(root, **counts):
    """That many images in each named folder."""
    for seed, (name, count) in enumerate(counts.items()):
        write_folders(root, shaded(count, seed=seed)[0], [0] * count, [name])
    return root
