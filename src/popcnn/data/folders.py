"""An image folder: a folder a class, perhaps under a folder a split."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from popcnn.data.examples import Examples, OnError, Source
from popcnn.data.layout import Layout, Part, find_layout
from popcnn.data.names import in_class_order, match_names
from popcnn.errors import InputError
from popcnn.vision.folders import find_images
from popcnn.vision.image_formats import open_image

_Files = dict[str, list[Path]]  # by class


def read_folders(path: Path, on_error: OnError, known: Sequence[str]) -> Source:
    layout = find_layout(path, known)
    parts = [part for part in (layout.train, layout.test) if part]
    files = [_files(part, on_error) for part in parts]
    names = in_class_order(files[0])
    found = [_examples(*pair, names, parts[0].origin) for pair in zip(parts, files, strict=True)]
    train, test = found[0] if layout.train else None, found[-1] if layout.test else None
    if train and not test and layout.unlabelled:
        train, test = train.hold_out()
    parents = dict.fromkeys([layout.root, *(part.parent for part in parts if part.parent)])
    for link in (link for parent in parents for link in parent.dead_links):
        on_error(f"the link {link} is broken, or leads back to a folder around it")
    skipped = _skipped_folders(layout) + [
        f"{parent.path} has {parent.own_images:,} image(s) outside its class folders"
        for parent in parents
        if parent.own_images
    ]
    unused = [str(x.path) for x in (*layout.spare, *layout.unlabelled, *layout.strangers)]
    return Source(train, test, names, is_numbered=False, unused=unused, skipped=skipped)


def common_shape(files: Sequence[Path], largest: tuple[int, ...]) -> tuple[int, ...]:
    """(C, H, W): grey if all are, and their own size if they share one within `largest`."""
    sizes, grey = set(), True
    for path in files:
        try:
            with path.open("rb") as file, open_image(file, str(path)) as image:
                sizes.add(image.size[::-1])
                grey = grey and Image.getmodebase(image.mode) == "L"
        except Exception:  # it is reported when it is decoded
            continue
    own = sizes.pop() if len(sizes) == 1 else largest
    return 1 if grey else 3, *(own if np.all(np.less_equal(own, largest)) else largest)


def _skipped_folders(layout: Layout) -> list[str]:
    return [f"{x.path} has no class folders of images" for x in layout.unlabelled] + [
        f"{x.path} is neither the training set nor a test set" for x in layout.strangers
    ]


def _files(part: Part, on_error: OnError) -> _Files:
    found = {
        name: list(find_images(folder.path, lambda error: on_error(str(error))))
        for name, folder in part.classes.items()
    }
    if not any(found.values()):
        raise InputError(
            f"{part.origin} has no folders of images, and no IDX or CIFAR-10 files. Put each "
            f"class's images in a folder with its name"
        )
    for name in (name for name, files in found.items() if not files):
        on_error(f"there are no images in {part.classes[name].path}")
    return {name: files for name, files in found.items() if files}


def _examples(part: Part, files: _Files, names: Sequence[str], namer: Path) -> Examples:
    numbers = match_names(files, names)
    if strangers := [name for name in files if name not in numbers]:
        raise InputError(
            f"{part.origin} has the classes {strangers[:10]}, which {namer} lacks. "
            f"Give the folders the same names in both"
        )
    order = sorted(files, key=numbers.__getitem__)
    classes = np.array([numbers[name] for name in order for _ in files[name]], np.int64)
    return Examples(str(part.origin), [path for name in order for path in files[name]], classes)
