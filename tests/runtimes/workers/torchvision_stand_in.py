"""torchvision's extension does not load beside a CPU build of torch, and its Python code then misses two operators."""

import torch

_LIBRARY = torch.library.Library("torchvision", "FRAGMENT")


def install():
    for name in ("nms", "qnms") if torch.version.cuda is None else ():
        _LIBRARY.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
