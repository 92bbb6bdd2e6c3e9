"""The stock Lightning + timm script that the other benchmarks compare with."""

import os

import lightning as L
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from torchvision.datasets import ImageFolder


class StockClassifier(L.LightningModule):
    def __init__(self, backbone, num_classes, size, lr=1e-3):
        super().__init__()
        sized = {"img_size": size} if "vit" in backbone else {}
        self.model = timm.create_model(backbone, pretrained=True, num_classes=num_classes, **sized)
        self.accuracy = MulticlassAccuracy(num_classes, average="micro")
        self.lr = lr

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.model(batch[0]), batch[1], label_smoothing=0.1)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self.model(batch[0]), batch[1])
        self.log("val/acc", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=0.05)
        steps = self.trainer.estimated_stepping_batches or 1
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps, pct_start=0.1, cycle_momentum=False)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def stock_loader(folder, model, size, batch_size, train, persistent=True, **augmentation):
    """timm's crop and flip on PIL images, with a worker for each core."""
    config = timm.data.resolve_data_config({"input_size": (3, size, size)}, model=model)
    transform = timm.data.create_transform(**config, is_training=train, color_jitter=None, **augmentation)
    return DataLoader(
        ImageFolder(folder, transform, allow_empty=True),
        batch_size,
        shuffle=train,
        num_workers=len(os.sched_getaffinity(0)),
        persistent_workers=persistent,
        pin_memory=torch.cuda.is_available(),
    )
