import importlib

import torch


def import_timm():
    try:
        return importlib.import_module("timm")
    except RuntimeError:
        # torchvision's build for CUDA cannot load its operators beside PyTorch's for the CPU, and
        # then fails to import for want of these two. No classifier uses them.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        return importlib.import_module("timm")
