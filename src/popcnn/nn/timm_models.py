"""From the name of one of timm's pretrained models to a network with its preprocessing and labels.

The architecture and its settings are those of the installed timm. Only the weights are downloaded,
and only as safetensors, which hold no code.
"""

from __future__ import annotations

import difflib
import importlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.graph.network import Network
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import Array
from popcnn.nn.exporting import explaining, from_torch
from popcnn.runtime.model import network_of

_WEIGHTS = "model.safetensors"
_RESIZES = {"center": "crop", "squash": "stretch"}
_INTERPOLATIONS = {"bilinear": "antialiased", "bicubic": "bicubic"}


def import_timm_model(name: str, input_shape: tuple[int, ...] | None) -> Network:
    pretrained = Pretrained(name)
    preprocessing, shape = _preprocessing(pretrained.settings), pretrained.input_shape(input_shape)
    network = network_of(from_torch(pretrained.module(shape), torch.zeros(1, *shape)))
    network, data = network.with_preprocessing(preprocessing), pretrained.timm.data
    if subset := data.infer_imagenet_subset({"num_classes": network.classes}):
        classes = data.ImageNetInfo(subset)
        labels, synsets = tuple(classes.label_descriptions()), tuple(classes.label_names())
        return replace(network, labels=labels, synsets=synsets)
    return network


class Pretrained:
    """One of timm's models. Nothing is downloaded until its module is asked for."""

    def __init__(self, name: str) -> None:
        remedy = "Install a torchvision that was built for your torch: see pytorch.org/get-started"
        with explaining("timm is installed, but cannot be imported", remedy):
            self.timm = importlib.import_module("timm")
        self.name = _registered_name(name, self.timm.list_pretrained())
        self.settings = self.timm.models.get_pretrained_cfg(self.name)

    def input_shape(self, given: tuple[int, ...] | None) -> tuple[int, ...]:
        own: tuple[int, ...] = self.settings.input_size
        if given is None:
            return own
        if len(given) != 3 or given[0] != own[0] or min(given) < 1:
            raise ModelError(
                f"an input shape is {own[0]} channels, a height and a width, not {given}"
            )
        limits.LIVE_VALUES.require(math.prod(given), "its input")
        return given

    def module(self, input_shape: tuple[int, ...], classes: int | None = None) -> nn.Module:
        """With `classes`, it has a new classifier, which starts at 0."""
        # Most architectures take any size. Those with position embeddings must be told it.
        is_resized = self.settings.fixed_input_size and input_shape != self.settings.input_size
        size: dict[str, Any] = {"img_size": input_shape[1:]} if is_resized else {}
        path = _download(self.settings.hf_hub_id)
        remedy = "Check the input shape. If the file is damaged, delete the model from that cache"
        # A new module draws random weights, which must not move the caller's generator.
        with explaining(f"timm cannot load {path}", remedy), torch.random.fork_rng([]):
            weights = {"file": path, "custom_load": False}
            module = self.timm.create_model(
                self.name, pretrained=True, pretrained_cfg_overlay=weights, **size
            )
            if classes:
                module.reset_classifier(classes)
                layers = [x for x in module.modules() if isinstance(x, nn.Linear | nn.Conv2d)]
                for parameter in layers[-1].parameters():
                    nn.init.zeros_(parameter)
        return module  # type: ignore[no-any-return]


def mean_and_scale(settings: Any) -> tuple[Array, Array]:
    """For pixels from 0 to 255."""
    return 255 * np.array(settings.mean), 1 / (255 * np.array(settings.std))


def _registered_name(name: str, pretrained: list[str]) -> str:
    """Without a tag, it is the architecture's name, for which timm has a default."""
    names = {x.lower(): x for full in pretrained for x in (full, full.partition(".")[0])}
    # A model's page on Hugging Face gives its name with these.
    wanted = name.strip().lower().removeprefix("hf-hub:").removeprefix("hf_hub:")
    wanted = wanted.removeprefix("timm/")
    if wanted in names:
        return names[wanted]
    similar = [names[x] for x in difflib.get_close_matches(wanted[:100], names)]
    hint = f"Did you mean {' or '.join(similar)}? " if similar else ""
    raise ModelError(
        f"timm has no pretrained model of this name. {hint}timm.list_pretrained() lists them all"
    )


def _preprocessing(settings: Any) -> Preprocessing:
    """That of timm's transform for evaluation."""
    resize = _RESIZES.get(settings.crop_mode)
    interpolation = _INTERPOLATIONS.get(settings.interpolation)
    if not (resize and interpolation and settings.crop_pct <= 1):
        raise ModelError(
            f"popcnn does not have its resize (crop_mode {settings.crop_mode}, crop_pct "
            f"{settings.crop_pct}, {settings.interpolation}). Choose another model, or use "
            f"popcnn.from_torch and give it the floats from timm's transform"
        )
    return Preprocessing.from_arguments(
        *mean_and_scale(settings), resize, interpolation, crop_fraction=settings.crop_pct
    )


def _download(repository: str | None) -> str:
    """The path of the weights, in Hugging Face's own cache."""
    from huggingface_hub import errors, hf_hub_download

    no_safetensors = ModelError(
        "its weights are not on Hugging Face as safetensors, and popcnn does not unpickle. "
        "Load it with timm, and give the module to popcnn.from_torch"
    )
    if not repository:
        raise no_safetensors
    failure = f"cannot download {repository} from Hugging Face"
    with explaining(failure, "Check the network, the free disk space and the HF_ variables"):
        try:
            return hf_hub_download(repository, _WEIGHTS)
        except errors.LocalEntryNotFoundError:  # a kind of the next
            raise ModelError(
                f"{failure}, which cannot be reached. Check the network and HF_HUB_OFFLINE, or "
                f"copy the file from popcnn convert on a machine that is online"
            ) from None
        except errors.EntryNotFoundError:
            raise no_safetensors from None
        except errors.GatedRepoError:
            raise ModelError(
                f"{failure}: it is gated. Accept its terms there, and log in with: hf auth login"
            ) from None
