"""The random head that RGC is compared with."""

from typing import override

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.finetune.network import head_names


class RandomHead(Callback):
    """Gives a classifier's head `nn.Linear`'s own initial weights. Other models keep theirs.

    timm scales some heads, such as MobileNetV3's, by the number of classes. With few classes the logits then start
    large, and training recovers slowly.
    """

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # This early, so that a weight average starts from the new head, DDP shares it and a checkpoint replaces it.
        if isinstance(pl_module, ImageClassifier):
            pl_module.configure_model()
            with torch.random.fork_rng([]):  # augmentation has to draw the same numbers as in a run with RGC
                for head in map(pl_module.network.get_submodule, head_names(pl_module.network)):
                    if isinstance(head, nn.Linear | nn.Conv2d):
                        head.reset_parameters()
