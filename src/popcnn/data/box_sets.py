"""From a path to labelled boxes: which format, which split, and where the images are."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from popcnn.data.box_labels import LabelledImage, portable_path, read_coco, read_voc, read_yolo
from popcnn.data.image_folders import TEST_NAMES, TRAIN_NAMES
from popcnn.errors import InputError, ModelError
from popcnn.formats import read_text
from popcnn.vision.arguments import read_labels
from popcnn.vision.folders import OnError, find_images

_SPLITS = (*TEST_NAMES, "", *TRAIN_NAMES)  # in order of preference. "" is no split
_CONTENT_WORDS = re.compile(r"(?:jpe?g|png)?(?:image|img)s?|(?:label|annotation|annot|xml)s?")
_NAME_FILES = ("classes.txt", "*.names", "*.labels", "labels.txt")
_KINDS = "a COCO .json file, a YOLO data.yaml, or a folder of images with COCO, YOLO or VOC labels"


@dataclass(frozen=True)
class BoxSet:
    kind: str  # "COCO", "VOC" or "YOLO"
    origin: str
    images: Sequence[LabelledImage]
    names: Sequence[str] = ()  # in the order of the classes' numbers, where the files give one
    unused: Sequence[str] = ()  # the other splits
    skipped: Sequence[str] = ()  # a reason for each thing left out


class _Split(NamedTuple):
    name: str  # one of `_SPLITS`
    origin: str
    read: Callable[[], BoxSet | None]  # None if it has no labels


def open_boxes(path: Path, split: str | None, images: Path | None, on_error: OnError) -> BoxSet:
    """The named `split`, or the best one that has labels. `images` is a COCO file's folder."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some names)
        raise InputError(f"there is no file or folder {path}. Name {_KINDS}")
    try:
        splits = sorted(_splits(path, images, on_error), key=lambda x: _SPLITS.index(x.name))
        wanted = (split or "").lower()
        chosen = [x for x in splits if x.name == wanted] if split else splits
        for one in chosen or [x for x in splits if x.name.startswith(wanted)]:
            if found := one.read():
                if images and found.kind != "COCO":
                    raise InputError(f"--images is for COCO labels, and {path} has {found.kind}'s")
                return replace(found, unused=[x.origin for x in splits if x is not one])
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except ModelError as error:  # of a text file
        raise InputError(str(error)) from None
    if split:
        names = ", ".join(dict.fromkeys(x.name for x in splits if x.name)) or "none"
        raise InputError(f"{path} has no split {split!r} with labelled boxes. Its splits: {names}")
    raise InputError(f"{path} has no images with labelled boxes. Name {_KINDS}")


def require_no_boxes(path: Path, classes: Sequence[str] = ()) -> None:
    """For training. `classes` are the folders that would be taken for classes, if any."""
    are_named = all(map(_without_content_words, classes)) and not all(map(_split_of, classes))
    if len(classes) > 1 and are_named:
        return  # they are classes, whatever lies beside the images
    try:
        kind = open_boxes(path, None, None, lambda message: None).kind
    except InputError:
        return
    raise InputError(
        f"{path} has {kind} labels, which are boxes for a detector. popcnn trains only "
        f"classifiers, from a folder of images a class. `popcnn eval` scores a detector on these"
    )


def _splits(path: Path, images: Path | None, on_error: OnError) -> Iterable[_Split]:
    if path.suffix.lower() == ".json" and not path.is_dir():
        return [_Split(_split_of(path.name), str(path), lambda: _read_coco(path, images))]
    if not path.is_dir():
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        return _yaml_splits(path, on_error) if is_yaml else []
    for file in _yaml_files(path):
        if splits := _yaml_splits(file, on_error):
            return splits
    return _coco_splits(path, images) or _folder_splits(path, on_error)


# COCO


def _coco_splits(folder: Path, images: Path | None) -> list[_Split]:
    def read(files: list[Path]) -> BoxSet:
        # COCO's own folder has its keypoints too, whose boxes are only the people's.
        files = [x for x in files if x.name.startswith("instances")] or files
        if len(files) > 1:
            raise InputError(f"{folder} has COCO labels in {_listed(files)}. Name one of them")
        return _read_coco(files[0], images)

    files = filter(_has_coco_boxes, _find(folder, "*.json", depth=2))
    return [
        _Split(name, _listed(group), functools.partial(read, group))
        for name, group in _by_split(files, lambda x: x.relative_to(folder).parts).items()
    ]


def _has_coco_boxes(path: Path) -> bool:
    content = path.read_bytes()  # far quicker than parsing the splits that are not wanted
    return b'"categories"' in content and b'"bbox"' in content


def _read_coco(path: Path, folder: Path | None) -> BoxSet:
    images, names = read_coco(path)
    if not images:
        raise InputError(f"{path} lists no images")
    folder = folder or _coco_image_folder(path, [x.path for x in images[:100]])
    found = [replace(x, path=_locate(x.path, [folder])) for x in images]
    return BoxSet("COCO", str(path), found, names)


def _coco_image_folder(path: Path, files: Sequence[Path]) -> Path:
    """The format does not say, so it is the folder near the labels that has most of the `files`."""
    own = path.parent
    root = own if _without_content_words(_name(own)) else _parent(own)
    folders = [root, *_find(root, "*/", depth=1)]
    for names in (files, [Path(x.name) for x in files]):
        counts = {x: sum(os.path.isfile(x / name) for name in names) for x in folders}  # noqa: PTH113
        if most := max(counts.values()):
            best = [x for x in folders if counts[x] == most]
            split = _split_of(path.name)
            alike = [x for x in best if split and _split_of(*x.parts[-2:]) == split]
            best = [own] if own in best else alike or best
            if len(best) > 1 and not names[0].is_absolute():
                raise InputError(f"{path}'s images may be in {_listed(best)}. Choose with --images")
            return best[0]
    raise InputError(f"no folder near {path} has its image {files[0]}. Name one with --images")


# YOLO's data.yaml


def _yaml_files(folder: Path) -> list[Path]:
    files = [x for x in _find(folder, "*.y*ml") if re.search(r"(?m)^(names|nc) *:", read_text(x))]
    files = [x for x in files if x.stem.lower() in ("data", "dataset")] or files
    if len(files) > 1:
        raise InputError(f"{folder} has the data sets {_listed(files)}. Name one of them")
    return files


def _read_yaml(path: Path) -> dict[str, Any]:
    """Every value stays text: YAML would make a class `no` false. Its `download` is never run."""
    import yaml

    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a YOLO data.yaml, which has the keys val and names")
    return {key.lower(): value for key, value in content.items() if value not in ("null", "~")}


def _yaml_splits(path: Path, on_error: OnError) -> list[_Split]:
    content = _read_yaml(path)
    root = portable_path(_texts(content.get("path") or ".", path)[0])
    folders = [path.parent / root, root, path.parent]
    places = {
        name: [_locate(portable_path(x), folders) for x in _texts(content[name], path)]
        for name in _SPLITS
        if content.get(name)
    }
    if "val" in places and not all(map(os.path.exists, places.get("test", ()))):
        del places["test"]  # templates name one that few people have

    def read(name: str) -> BoxSet | None:
        images: list[Path] = []
        for place in places[name]:
            if not os.path.exists(place):  # noqa: PTH110
                raise InputError(f"the {name} set of {path} is {place}, which does not exist")
            images += find_images(place, on_error) if place.is_dir() else _read_list(place)
        is_whole = all(map(Path.is_dir, places[name]))
        return _read_beside(images, _listed(places[name]), is_whole, [".txt"], path)

    return [_Split(name, _listed(places[name]), functools.partial(read, name)) for name in places]


def _texts(value: object, path: Path) -> list[str]:
    values: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(x, str) for x in values):
        raise InputError(f"{path} has a nested value where a name or a path belongs")
    return values


def _yolo_classes(path: Path | None) -> tuple[list[str], bool]:
    """Their names, from a `data.yaml` or a list; and whether keypoints follow each box."""
    if path is None:
        return [], False
    if path.suffix.lower() not in (".yaml", ".yml"):
        if not (listed := read_labels(path)):
            raise InputError(f"{path} is empty. List the classes in it, one a line, or remove it")
        return listed, False
    content = _read_yaml(path)
    names = content.get("names") or []
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not isinstance(names, list) or None in names:
        raise InputError(f"the names in {path} are not a list, or numbered from 0 without gaps")
    return _texts(names, path), "kpt_shape" in content


def _names_file(labels: Path, root: Path) -> Path | None:
    """Beside the labels, or above them within the data set."""
    folders = [labels]
    while len(folders) < 4 and _is_structural(_name(folders[-1])):
        folders.append(_parent(folders[-1]))
    for folder in (*folders, root):
        for files in (_yaml_files(folder), *(_find(folder, pattern) for pattern in _NAME_FILES)):
            if len(files) > 1:
                raise InputError(f"the classes may be those of {_listed(files)}. Keep one of them")
            if files:
                return files[0]
    return None


# A file of labels for each image: YOLO and VOC


def _folder_splits(folder: Path, on_error: OnError) -> list[_Split]:
    """They are lists of images, as VOC and Darknet have, or else subfolders."""
    images, suffixes = (
        {x: x.relative_to(folder) for x in find_images(folder, on_error)},
        [".xml", ".txt"],
    )
    if not images:  # it may be the labels' folder
        images = {x: x.relative_to(twin) for twin in _twins(folder) for x in find_images(twin)}
        suffixes = [suffix for suffix in suffixes if _find(folder, f"*{suffix}", depth=2)]

    def read_lists(files: list[Path]) -> BoxSet | None:
        listed = [image for file in files for image in _read_list(file)]
        return _read_beside(listed, _listed(files), False, suffixes, folder)

    stems = {image.stem for image in images}
    lists = [
        file
        for file in (*_find(folder, "*.txt"), *_find(folder, "ImageSets/Main/*.txt", depth=2))
        if file.stem.lower().rstrip("0123456789") in _SPLITS and file.stem not in stems
    ]
    if any(_split_of(file.name) in TEST_NAMES for file in lists):
        groups = _by_split([x for x in lists if _split_of(x.name)], lambda x: [x.name])
        return [_Split(k, _listed(v), functools.partial(read_lists, v)) for k, v in groups.items()]
    splits = []
    for name, group in _by_split(images, lambda x: images[x].parts[:-1]).items():
        origin = os.path.commonpath({x.parent for x in group}) or "."
        read = functools.partial(_read_beside, group, origin, True, suffixes, folder)
        splits.append(_Split(name, origin, read))
    return splits


def _read_list(path: Path) -> list[Path]:
    """Of images' paths; or in VOC's `ImageSets/Main`, of their names without a suffix."""
    lines = dict.fromkeys(filter(None, map(str.strip, read_text(path).split("\n"))))
    if path.parent.name.lower() != "main":
        return [_locate(portable_path(line), [path.parent]) for line in lines]
    root = path.parents[2]
    folders = [x for x in _find(root, "*/") if _has_content_word(x.name)]
    images = {image.stem: image for folder in folders for image in find_images(folder)}
    return [images.get(line, root / "JPEGImages" / f"{line}.jpg") for line in lines]


def _read_beside(
    images: Sequence[Path], origin: str, is_whole: bool, suffixes: Sequence[str], home: Path
) -> BoxSet | None:
    """Each image's labels have its name, and are in its folder or a twin of that.

    `is_whole` says that the images are all that their folders have. `home` is the path given.
    """
    for suffix in suffixes:
        files = {x: _label_files(x, suffix) for x in dict.fromkeys(x.parent for x in images)}
        pairs = {x: file for x in images if (file := files[x.parent].get(x.stem))}
        if pairs:
            break
    else:
        return None
    skipped = []
    spare = {file for x in files.values() for file in x.values()} - {*pairs.values()}
    if spare := {x for x in spare if is_whole and _is_label_file(x)}:
        skipped.append(f"{len(spare):,} file(s) of labels have no image, such as {min(spare)}")
    # A folder without any labels, such as one of masks or drawings, is no part of the set.
    folders = {x.parent for x in pairs}
    members = [x for x in images if home.is_file() or not folders.isdisjoint(x.parents)]
    if suffix == ".xml":
        if bare := [x for x in members if x not in pairs]:
            skipped.append(f"{len(bare):,} image(s) have no XML file, such as {bare[0]}")
        return BoxSet("VOC", origin, [read_voc(x, y) for y, x in pairs.items()], skipped=skipped)
    source = home if home.is_file() else _names_file(next(iter(pairs.values())).parent, home)
    names, has_keypoints = _yolo_classes(source)
    labelled = [  # in YOLO's format, an image without a file has no objects
        read_yolo(pairs[x], x, names, has_keypoints) if x in pairs else LabelledImage(x)
        for x in members
    ]
    return BoxSet("YOLO", origin, labelled, names, skipped=skipped)


def _label_files(images: Path, suffix: str) -> dict[str, Path]:
    """By their stems. As for Ultralytics, a twin folder's come before those beside the images."""
    inner = [x for x in _find(images, "*/") if not _without_content_words(x.name)]
    folders = (images, *inner, *_twins(images))
    return {x.stem: x for folder in folders for x in _find(folder, f"*{suffix}")}


def _is_label_file(path: Path) -> bool:
    return not (_is_structural(path.stem) or re.match("classes|readme", path.stem.lower()))


def _twins(folder: Path) -> list[Path]:
    """Such as `labels/val` for `images/val`, and `Annotations` for `JPEGImages`."""
    place, below = folder, Path()
    while name := _name(place):
        place, rest = _parent(place), _without_content_words(name)
        others = _find(place, "*/") if _has_content_word(name) else []
        twins = [
            x / below for x in others if x.name != name and _without_content_words(x.name) == rest
        ]
        if twins := list(filter(os.path.isdir, twins)):
            return twins
        below = name / below
    return []


# Names and paths


def _split_of(*names: str) -> str:
    words = re.findall("[a-z]+", _CONTENT_WORDS.sub(" ", " ".join(names).lower()))
    return next((word for word in reversed(words) if word in _SPLITS), "")


def _by_split(
    paths: Iterable[Path], names: Callable[[Path], Sequence[str]]
) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(_split_of(*names(path)), []).append(path)
    return groups


def _has_content_word(name: str) -> bool:
    return bool(_CONTENT_WORDS.search(name.lower()))


def _without_content_words(name: str) -> str:
    return re.sub(r"[\W_]", "", _CONTENT_WORDS.sub("", name.lower()))


def _is_structural(name: str) -> bool:
    """Whether it names a part of a data set, such as `JPEGImages` or `val2017`."""
    return bool(_split_of(name)) or not _without_content_words(name)


def _locate(path: Path, folders: Sequence[Path]) -> Path:
    """A path that was written on another machine is found by its end, which keeps its split."""
    parts = path.parts
    splits = [number for number, name in enumerate(parts[:-1]) if _split_of(name)]
    is_image = bool(path.suffix)
    starts = range(len(parts) if is_image or not splits else splits[-1] + 1)
    places = (folder.joinpath(*parts[start:]) for start in starts for folder in folders)
    return next(filter(os.path.exists, places), folders[0] / path)


def _find(folder: Path, pattern: str, depth: int = 0) -> list[Path]:
    """In any letter case, down to `depth` subfolders. Hidden files are left out."""
    pattern = re.sub("[a-zA-Z]", lambda x: f"[{x[0].lower()}{x[0].upper()}]", pattern)
    found = (glob.glob("*/" * n + pattern, root_dir=folder) for n in range(depth + 1))  # noqa: PTH207
    paths = [folder / name for names in found for name in sorted(names)]
    return paths if pattern.endswith("/") else list(filter(os.path.isfile, paths))


def _name(folder: Path) -> str:
    return Path(os.path.abspath(folder)).name  # noqa: PTH100 (of `.` too, and not of a link's target)


def _parent(folder: Path) -> Path:
    return Path(os.path.normpath(folder / ".."))


def _listed(paths: Sequence[Path]) -> str:
    return " and ".join(map(str, paths[:5]))
