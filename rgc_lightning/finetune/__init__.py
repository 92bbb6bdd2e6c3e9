"""Fine-tune a timm backbone on a folder of images."""

from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.finetune.datamodule import ImageDataModule

__all__ = ["ImageClassifier", "ImageDataModule"]
