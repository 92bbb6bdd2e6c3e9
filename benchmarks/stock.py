"""The stock Lightning + timm script that the other benchmarks compare with."""

import os

import lightning as L
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader


def pretrained(backbone, size, **arguments):
    sized = {"img_size": size} if "vit" in backbone else {}
    return timm.create_model(backbone, pretrained=True, **sized, **arguments).to(memory_format=torch.channels_last)


class StockClassifier(L.LightningModule):
    def __init__(self, backbone, num_classes, size, lr=1e-3, head_lr_multiplier=1):
        super().__init__()
        self.model = pretrained(backbone, size, num_classes=num_classes)
        self.model.get_classifier().reset_parameters()  # timm's large initial weights handicap MobileNets
        self.accuracy = MulticlassAccuracy(num_classes, average="micro")
        self.lr, self.head_lr_multiplier = lr, head_lr_multiplier

    def forward(self, images):
        return self.model(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("val/acc", self.accuracy)

    def configure_optimizers(self):
        head = list(self.model.get_classifier().parameters())
        body = [parameter for parameter in self.parameters() if parameter not in set(head)]
        rates = [self.lr, self.lr * self.head_lr_multiplier]
        optimizer = torch.optim.AdamW([{"params": body}, {"params": head}], self.lr, weight_decay=0.05, fused=True)
        steps = self.trainer.estimated_stepping_batches or 1
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, steps, pct_start=0.1, cycle_momentum=False)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class ImageFiles(Dataset):
    """`ImageFolder` for a list of files. An image's class is the name of its folder."""

    def __init__(self, paths, classes, transform):
        self.paths, self.transform = paths, transform
        self.targets = [classes.index(path.parent.name) for path in paths]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(default_loader(self.paths[index])), self.targets[index]


def stock_loader(images, model, size, batch_size, train, persistent=True, classes=None, **augmentation):
    """timm's crop and flip on PIL images, from a folder or a list of files, with a worker for each of several cores."""
    config = timm.data.resolve_data_config({"input_size": (3, size, size)}, model=model)
    transform = timm.data.create_transform(**config, is_training=train, color_jitter=None, **augmentation)
    cores = len(os.sched_getaffinity(0))
    workers = cores if cores > 1 else 0
    return DataLoader(
        ImageFiles(images, classes, transform) if classes else ImageFolder(images, transform, allow_empty=True),
        batch_size,
        shuffle=train,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,  # Python's default would import torch again in each run
        persistent_workers=persistent and workers > 0,
        pin_memory=torch.cuda.is_available(),
    )
