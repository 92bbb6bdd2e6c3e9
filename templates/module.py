"""A plain LightningModule to copy and edit. Only the callback knows about RGC.

python module.py photos/ --backbone resnet18 --epochs 5
"""

import argparse

import lightning as L
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torchmetrics.classification import MulticlassAccuracy

from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageDataModule


class Classifier(L.LightningModule):
    def __init__(self, backbone: str, num_classes: int, lr: float, pretrained: bool = True) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = timm.create_model(backbone, pretrained=pretrained, num_classes=num_classes)
        self.accuracy = MulticlassAccuracy(num_classes, average="micro")

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels, label_smoothing=0.1)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.accuracy.update(self(images), labels)
        self.log("val/acc", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr, weight_decay=0.05)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="a folder of class folders, or a CSV")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--image_size", type=int)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args()

    data = ImageDataModule(options.root, options.image_size)
    model = Classifier(options.backbone, data.num_classes, options.lr, options.pretrained)
    trainer = L.Trainer(max_epochs=options.epochs, callbacks=[RGCHeadInit()])
    trainer.fit(model, data)
    print(f"Validation accuracy: {trainer.callback_metrics['val/acc']:.1%}")
