"""Judge a solved model by its own output, whatever its head looks like."""

import torch
from torch import nn

from rgc_lightning import init_head


def pictures(size, rows=6, channels=3):
    labels = torch.arange(rows) % 3
    patterns = nn.functional.interpolate(2 * torch.randn(3, channels, 4, 4), size=size)
    return patterns[labels] + 0.01 * torch.randn(rows, channels, size, size), labels


@torch.no_grad()
def assert_model_follows_its_head(model, size, channels=3):
    """Solve `model` for two opposite labellings: no random layer left in the way could get both right."""
    images, labels = pictures(size, channels=channels)
    # Fresh norms are nearly the identity, which would hide features taken on the wrong side of one.
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.affine:
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(0, 0.2)
    # Layer scales that start near zero would leave an untrained network's features the same for every image.
    for name, scale in model.named_parameters():
        if "gamma" in name and scale.abs().max() < 1e-3:
            scale.fill_(0.1)
    # A first pass in training mode gives them running statistics, without which a deep untrained network has no signal.
    init_head(model.train(), [(images, labels)], ridge=1, overwrite=True, verbose=False)
    for targets in ((labels + 1) % 3, labels):
        report = init_head(model.eval(), [(images, targets)], overwrite=True, verbose=False)
        output = model(images)
        assert getattr(output, "logits", output).argmax(1).tolist() == targets.tolist()
    return report
