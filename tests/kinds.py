"""One module with a head of every kind, for rows of `blobs`."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.toys import Stepping


class Cosine(nn.Linear):
    def forward(self, features):
        return 10 * F.linear(F.normalize(features), F.normalize(self.weight))


def every_kind(inputs, labels, side=2):
    """Return the module. Its pictures are `side` pixels wide, and its grown head knows three of the `labels`."""
    heads = {name: nn.Linear(8, 4) for name in ("tokens", "last_token", "grown")}
    heads["grown"].weight.data[:3] = torch.stack([inputs[labels == label].mean(0) for label in range(3)])
    heads["grown"].bias.data[3] = 0
    heads |= {"tags": nn.Linear(8, 3), "numbers": nn.Linear(8, 2), "cosine": Cosine(8, 4)}
    heads |= {"pixels": nn.Conv2d(8, 4, 1), "masks": nn.Conv2d(8, 3, 3, padding=1)}

    def step(module, inputs, labels):
        pixels = (inputs[:, :, None, None] + inputs[:, :4].view(-1, 1, 2, 2) / 9).repeat(1, 1, side // 2, side // 2)
        tokens, tags = pixels.flatten(2).mT, (inputs[:, :3] > 0).float()
        return (
            F.binary_cross_entropy_with_logits(module.tags(inputs), tags)
            + F.l1_loss(module.numbers(inputs), inputs[:, :2].square())
            + F.cross_entropy(module.pixels(pixels), labels.view(-1, 1, 1).expand(-1, side, side))
            + F.binary_cross_entropy_with_logits(module.masks(pixels), tags[..., None, None].repeat(1, 1, side, side))
            + F.cross_entropy(module.tokens(tokens).mT, labels[:, None].expand(-1, side**2))
            + F.cross_entropy(module.last_token(tokens)[:, -1], labels)
            + F.cross_entropy(module.cosine(inputs), labels)
            + F.cross_entropy(module.grown(inputs), labels)
        )

    return Stepping(step, **heads)
