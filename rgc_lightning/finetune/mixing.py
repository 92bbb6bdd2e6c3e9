"""Mixup and cutmix."""

from torch import Tensor
from torchvision.transforms import v2


def mix(images: Tensor, labels: Tensor, num_classes: int, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Return the batch blended by one of the methods whose alpha is above zero, with soft labels [B, K]."""
    alphas = {v2.MixUp: mixup, v2.CutMix: cutmix}
    methods = [method(alpha=alpha, num_classes=num_classes) for method, alpha in alphas.items() if alpha]
    return v2.RandomChoice(methods)(images, labels) if methods else (images, labels)
