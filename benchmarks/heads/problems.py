"""The fine-tuning problems: for each, its data, network, loss and score."""

import csv
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.functional import classification as metrics
from torchmetrics.functional import r2_score

from benchmarks.heads import camvid

RESNET, MINILM = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
INTENTS, TOKENS = 77, 32


class Problem(NamedTuple):
    title: str
    dataset: Callable  # of the data folder and a split
    network: Callable
    head: str
    loss: Callable
    score: Callable  # of all outputs and targets; higher is better
    batch_size: int
    first_lr: float  # where tuning starts


def resnet():
    return timm.create_model(RESNET, pretrained=True, num_classes=camvid.CLASSES)


def unet():
    import segmentation_models_pytorch as smp

    return smp.Unet(f"tu-{RESNET}", encoder_weights=True, classes=camvid.CLASSES)


class StagesSegmenter(nn.Module):
    """A 1x1 convolution on the encoder's four stages, which are resampled to stride 8 and concatenated."""

    def __init__(self):
        super().__init__()
        self.encoder = timm.create_model(RESNET, pretrained=True, features_only=True, out_indices=(1, 2, 3, 4))
        self.head = nn.Conv2d(sum(self.encoder.feature_info.channels()), camvid.CLASSES, 1)

    def forward(self, images):
        stages = self.encoder(images)
        features = torch.cat([F.interpolate(each, stages[1].shape[2:], mode="bilinear") for each in stages], 1)
        return F.interpolate(self.head(features), images.shape[2:], mode="bilinear")


class IntentClassifier(nn.Module):
    """A Linear on the mean of the tokens, which is how the encoder was trained to be read."""

    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).train()
        self.head = nn.Linear(self.encoder.config.hidden_size, INTENTS)

    def forward(self, tokens):
        mask = tokens != self.encoder.config.pad_token_id
        states = self.encoder(tokens, mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


@cache
def banking(data, split):
    """Return token ids and intents. Every tenth training row is for validation, and every third test row is kept."""
    from transformers import AutoTokenizer

    with (data / "banking77" / ("test.csv" if split == "test" else "train.csv")).open(encoding="utf-8") as file:
        texts, intents = zip(*list(csv.reader(file))[1:], strict=True)
    names = sorted(set(intents))
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    places = torch.arange(len(texts))
    kept = {"train": places % 10 > 0, "val": places % 10 == 0, "test": places % 3 == 0}[split]
    return TensorDataset(tokens[kept], torch.tensor([names.index(each) for each in intents])[kept])


def mean_average_precision(logits, labels):
    precisions = metrics.multilabel_average_precision(logits.sigmoid(), labels.long(), labels.shape[1], average=None)
    return precisions[labels.any(0)].mean()


def miou(logits, masks):
    return metrics.multiclass_jaccard_index(logits.argmax(1), masks, camvid.CLASSES, ignore_index=camvid.VOID)


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


_tags, _shares = (partial(camvid.tiles, multi_label=each) for each in (True, False))
_pixel_loss = partial(F.cross_entropy, ignore_index=camvid.VOID)
_r2 = partial(r2_score, multioutput="variance_weighted")  # which ranks as the squared error does
PROBLEMS = {
    "multi_label": Problem(
        "Multi-label, mAP", _tags, resnet, "fc", F.binary_cross_entropy_with_logits, mean_average_precision, 32, 1e-3
    ),
    "regression": Problem("Regression, R²", _shares, resnet, "fc", F.mse_loss, _r2, 32, 1e-3),
    "text": Problem("Text, accuracy", banking, IntentClassifier, "head", F.cross_entropy, accuracy, 32, 1e-4),
    "unet": Problem("U-Net, mIoU", camvid.frames, unet, "segmentation_head", _pixel_loss, miou, 8, 1e-3),
    "stages": Problem("Encoder's stages, mIoU", camvid.frames, StagesSegmenter, "head", _pixel_loss, miou, 8, 1e-3),
}
