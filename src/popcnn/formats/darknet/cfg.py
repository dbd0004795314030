"""A `.cfg` file as sections, whose values know their lines; and the keys that each may have."""

from __future__ import annotations

import contextlib
import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats import read_text

_LARGEST_NUMBER = 2**31
_COMMENT = re.compile(r"#|^;|\s;")


def read_cfg(path: Path) -> tuple[Section, list[Section]]:
    """The [net] section, and the layers."""
    sections: list[Section] = []
    for number, written in enumerate(read_text(path).split("\n"), 1):
        line = _COMMENT.split(written, maxsplit=1)[0].strip().lower()
        key, equals, value = (part.strip() for part in line.partition("="))
        if line.startswith("[") and line.endswith("]"):
            sections.append(_open_section(path, number, line[1:-1].strip(), len(sections) - 1))
        elif key and equals and sections:
            # As in Darknet, the first of two equal keys counts.
            sections[-1].values.setdefault(key, value)
            sections[-1].lines.setdefault(key, number)
        elif line:
            wanted = "a [section] or key=value" if sections else "[net]"
            raise ModelError(
                f"{path}, line {number}: expected {wanted}, but found {_quoted(written.strip())}. "
                f"Start a comment with #"
            )
    if len(sections) < 2:
        raise ModelError(f"{path} has no layers. A Darknet cfg is [net], then a section a layer")
    for section in sections[1:]:
        _check_keys(section)
    return sections[0], sections[1:]


def _open_section(path: Path, line: int, name: str, index: int) -> Section:
    kind, where = SYNONYMS.get(name, name), f"{path}, line {line}"
    if (kind == "net") != (index < 0):
        raise ModelError(f"{where}: a cfg has one [net] section, and it comes first")
    if index >= 0 and kind not in LAYERS:
        raise ModelError(
            f"{where}: popcnn has no layer {_quoted(f'[{name}]')}.{_suggestion(name, LAYERS)} "
            f"Its layers are {', '.join(LAYERS)}"
        )
    limits.CFG_LAYERS.require(index + 1, f"{where}: it")
    return Section(path, line, kind, index)


def _check_keys(section: Section) -> None:
    keys = LAYERS[section.kind]
    fixed = {**_EVERY_LAYER.fixed, **keys.fixed}
    known = f"{keys.read} {keys.ignored} {_EVERY_LAYER.ignored}".split()
    for key, value in section.values.items():
        if key in fixed and value != fixed[key]:
            supported = f"only {key}={fixed[key]}" if fixed[key] else f"only layers without {key}"
            problem = f"{_quoted(f'{key}={value}')} changes the result, and popcnn runs {supported}"
            raise section.error(problem, key)
        if key not in fixed and key not in known:
            raise section.error(
                f"the key {_quoted(key)} is unknown.{_suggestion(key, known)} "
                f"If it only steers training, remove its line",
                key,
            )


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


@dataclass
class Section:
    path: Path
    line: int
    kind: str
    index: int  # Darknet's number for the layer; -1 for [net]
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"layer {self.index} ([{self.kind}], line {self.line} of {self.path})"

    def error(self, problem: str, key: str = "") -> ModelError:
        """An error at the key's line, or else at the section's."""
        line = self.lines.get(key, self.line)
        return LocatedError(f"{self.path}, line {line}, in [{self.kind}]: {problem}")

    @contextlib.contextmanager
    def locating(self) -> Iterator[None]:
        """Gives the section's line to an error that has no place yet."""
        try:
            yield
        except LocatedError:
            raise
        except ModelError as error:
            raise self.error(str(error)) from None

    def numbers(self, key: str) -> list[float]:
        if key not in self.values:
            raise self.error(f"{key} is missing. Add a line that starts with {key}=")
        words = self.values[key].rstrip(",").split(",")
        try:
            numbers = [float(word) for word in words]
        except ValueError:
            numbers = [math.nan]
        if not all(abs(number) < _LARGEST_NUMBER for number in numbers):
            raise self._wrong(key, "numbers below 2**31, with a decimal point and commas between")
        return numbers

    def integers(self, key: str) -> list[int]:
        numbers = self.numbers(key)
        if not all(number.is_integer() for number in numbers):
            raise self._wrong(key, "whole numbers")
        return [int(number) for number in numbers]

    def number(self, key: str, default: float | None = None) -> float:
        if default is not None and key not in self.values:
            return default
        first, *others = self.numbers(key)
        if others:
            raise self._wrong(key, "one number, with a point as the decimal mark")
        return first

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        number = self.number(key, default)
        if number % 1 or number < least:
            raise self._wrong(key, f"a whole number of at least {least}")
        return int(number)

    def flag(self, key: str) -> bool:
        return bool(self.integer(key, 0, least=0))

    def _wrong(self, key: str, wanted: str) -> ModelError:
        return self.error(f"{key} takes {wanted}, not {_quoted(self.values[key])}", key)


class LocatedError(ModelError):
    """An error that already says where the fault lies: at a line of the cfg, or in the weights."""


# The sections and keys that popcnn knows, after AlexeyAB/darknet's parser


@dataclass(frozen=True)
class Keys:
    """Names are separated by spaces."""

    read: str = ""
    ignored: str = ""  # they steer training, or Darknet's own commands
    # These change the result in ways that popcnn lacks, unless they have the value given here.
    fixed: Mapping[str, str | None] = field(default_factory=dict)


SYNONYMS = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "local_avg": "local_avgpool",
    "soft": "softmax",
    "silence": "empty",
}

_EVERY_LAYER = Keys(
    ignored="burnin_update clip dont_update learning_rate onlyforward smooth stopbackward stream "
    "train_only_bn wait_stream",
    fixed={"dontload": "0", "dontloadscales": "0"},
)

_POOL = "size stride stride_x stride_y padding"
_HEAD = """
    absolute beta1 beta_nms bias_match class_scale cls_normalizer coord_scale counters_per_class
    delta_normalizer dets_for_show dets_for_track embedding_layer focal_loss ignore_thresh iou_loss
    iou_normalizer iou_thresh iou_thresh_kind jitter label_smooth_eps log map mask_scale max
    max_delta nms_kind noobject_scale obj_normalizer object_scale objectness_smooth random rescore
    resize show_details sim_thresh sqrt thresh track_ciou_norm track_history_size truth_thresh
    uc_normalizer
"""

LAYERS = {
    "convolutional": Keys(
        "activation batch_normalize bin_output cbn dilation filters groups pad padding size stride "
        "stride_x stride_y xnor",
        "angle assisted_excitation dot grad_centr reverse rotate stretch stretch_sway sway",
        {"antialiasing": "0", "binary": "0", "coordconv": "0", "flipped": "0", "share_index": None},
    ),
    "connected": Keys("activation batch_normalize output"),
    "batchnorm": Keys(),
    "activation": Keys("activation"),
    "maxpool": Keys(
        _POOL,
        "out_channels pad",
        {"antialiasing": "0", "maxpool_depth": "0", "maxpool_zero_nonmax": "0"},
    ),
    "local_avgpool": Keys(_POOL),
    "avgpool": Keys(),
    "route": Keys("layers groups group_id"),
    "shortcut": Keys(
        "activation from", "weights_normalizion weights_normalization", {"weights_type": "none"}
    ),
    "scale_channels": Keys("activation from", fixed={"scale_wh": "0"}),
    "sam": Keys("activation from"),
    "upsample": Keys("scale stride"),
    "reorg": Keys("stride", fixed={"reverse": "0"}),
    "reorg3d": Keys("stride", fixed={"reverse": "0"}),
    "crop": Keys("crop_height crop_width noadjust", "angle exposure flip saturation shift"),
    "dropout": Keys(ignored="dropblock dropblock_size_abs dropblock_size_rel probability"),
    "cost": Keys(ignored="ratio scale type"),
    "empty": Keys(),
    "softmax": Keys("temperature", "noloss", {"groups": "1", "spatial": "0", "tree": None}),
    "region": Keys(
        "anchors classes num softmax", _HEAD, {"classfix": "0", "coords": "4", "tree": None}
    ),
    "yolo": Keys("anchors beta_nms classes mask new_coords nms_kind num scale_x_y", _HEAD),
    "gaussian_yolo": Keys(
        "anchors beta_nms classes mask nms_kind num scale_x_y", _HEAD, {"yolo_point": "center"}
    ),
}
