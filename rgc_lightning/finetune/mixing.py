"""Mixup and cutmix."""

from torch import Tensor, nn
from torchvision.transforms import v2


class MixupCutMix(nn.Module):
    """In training mode, blends each batch by one of the methods whose alpha is above zero, and gives soft labels."""

    def __init__(self, num_classes: int, mixup: float, cutmix: float) -> None:
        super().__init__()
        alphas = {v2.MixUp: mixup, v2.CutMix: cutmix}
        methods = [method(alpha=float(alpha), num_classes=num_classes) for method, alpha in alphas.items() if alpha]
        self.choice = v2.RandomChoice(methods) if methods else None

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.choice(images, labels) if self.training and self.choice else (images, labels)
