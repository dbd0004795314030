"""The sections and keys of a cfg that popcnn knows, after AlexeyAB/darknet's parser."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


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

EVERY_LAYER = Keys(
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
}
