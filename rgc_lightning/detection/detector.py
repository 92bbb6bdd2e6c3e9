"""The detector's LightningModule."""

from typing import Any, Self, get_args, override

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from rgc_lightning.arguments import expect, expect_one_of
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.console import say
from rgc_lightning.detection.data.dataset import Boxes, DetectionBatch
from rgc_lightning.detection.data.module import DEFAULT_IMAGE_SIZE, DetectionDataModule
from rgc_lightning.detection.evaluation import DetectorEvaluation
from rgc_lightning.detection.metrics import Result, mean_average_precision
from rgc_lightning.detection.networks.detr import Detr
from rgc_lightning.detection.networks.family import Architecture, Family
from rgc_lightning.detection.networks.torchvision import Torchvision
from rgc_lightning.images.spec import InputSpec
from rgc_lightning.training.module import FineTuneModule
from rgc_lightning.training.network import batch_norms, best_precision, meta_model
from rgc_lightning.training.optimization import Groups, parameter_groups, planned_steps, scheduled_optimizer

_WIDTH_STEP = 64  # FCOS normalises its channels in 32 groups, each of which needs two values at the coarsest level


class ObjectDetector(FineTuneModule):
    """A pretrained detector with a new classification layer, trained by AdamW with a warm-up and a cosine schedule.

    Args:
        architecture: faster_rcnn, fcos or retinanet from torchvision, or detr from transformers.
        backbone: A timm model name, to build a new torchvision detector on. By default the one trained on COCO is used.
        num_classes: Without the background. Needed only without a `DetectionDataModule`, which supplies the classes.
        class_names: The classes in the order of the labels, in place of `num_classes`.
        image_size: The longer side of the images. Needed only without a `DetectionDataModule`.
        pretrained: Start from the COCO weights, or from timm's for a `backbone`.
        weights: An earlier run's checkpoint to start from instead; or a torchvision state dict's file; or for DETR a
            name on the Hugging Face hub or a folder.
        fpn_channels: Width of the feature pyramid on a `backbone`.
        network_args: More arguments for torchvision's detector, such as box_score_thresh, or for `DetrConfig`.
        lr: The peak learning rate.
        weight_decay: AdamW's weight decay. Biases and norm layers have none.
        warmup: Share of the steps in which the learning rate rises.
        head_lr_multiplier: The classification layer's learning rate over `lr`. By default 1.
        backbone_lr_multiplier: The backbone's learning rate over `lr`; 0 freezes it. Default: 0.1 for DETR, else 1.
        freeze_bn: Keep BatchNorm's pretrained running statistics, which batches of a few images cannot replace.
    """

    kind = "rgc_lightning.detection.ObjectDetector"
    score = "val/map_50"
    data_class = DetectionDataModule
    evaluation_class = DetectorEvaluation

    def __init__(
        self,
        architecture: Architecture = "faster_rcnn",
        backbone: str | None = None,
        num_classes: int | None = None,
        class_names: list[str] | None = None,
        image_size: int | None = None,
        pretrained: bool = True,
        weights: str | None = None,
        fpn_channels: int = 256,
        network_args: dict[str, Any] | None = None,
        lr: float = 1e-4,
        weight_decay: float = 1e-4,
        warmup: float = 0.1,
        head_lr_multiplier: float | None = None,
        backbone_lr_multiplier: float | None = None,
        freeze_bn: bool = True,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        expect_one_of(get_args(Architecture), architecture=architecture)
        if fpn_channels < 1 or fpn_channels % _WIDTH_STEP:
            raise ValueError(f"Expected `fpn_channels` to be a multiple of {_WIDTH_STEP}, got {fpn_channels}.")
        if backbone and ":" in backbone:
            raise ValueError(
                f"Expected a name that timm has built in, so that checkpoints need no download: {backbone}."
            )
        expect("from 0 to 1", warmup=warmup)
        expect("at least 0", lr=lr, weight_decay=weight_decay, head_lr_multiplier=head_lr_multiplier)
        expect("at least 0", backbone_lr_multiplier=backbone_lr_multiplier)
        self.class_names = class_names
        self._family = self._family_at(image_size or DEFAULT_IMAGE_SIZE)
        self._results: list[Result] = []
        if count := len(class_names or ()) or num_classes:
            self._build(count)

    @property
    def image_size(self) -> int:
        return self._family.image_size

    @override
    def input_spec(self) -> InputSpec:
        return super().input_spec()._replace(longer_side=self.image_size)

    @override
    def best_precision(self, device: torch.device) -> str:
        backbone = self.hparams["backbone"]
        return best_precision(meta_model(backbone, {}) if backbone else nn.Identity(), device)

    @override
    def configure_model(self) -> None:
        if self._attached_trainer() and self.trainer.precision in ("16-true", "bf16-true"):
            raise ValueError(f"{self.trainer.precision} would round the boxes' coordinates. Use mixed precision.")
        super().configure_model()

    @override
    def build_for(self, data: DetectionDataModule) -> None:
        if not hasattr(self, "network"):
            self._family = self._family_at(data.longer_side)
            self._build(data.num_classes)
        elif data.longer_side != self.image_size:
            raise ValueError(f"The model was built with image_size={self.image_size}, not {data.longer_side}.")

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings, trainer = self.hparams, self.trainer
        if settings["head_lr_multiplier"] is None:
            settings["head_lr_multiplier"] = 1.0
        on_backbone = f" on {settings['backbone']}" if settings["backbone"] else ""
        say(
            f"{settings['architecture']}{on_backbone} at {self.image_size} px, {trainer.precision}: "
            f"{planned_steps(trainer)} steps of AdamW, learning rate {settings['lr']:g} (head "
            f"x{settings['head_lr_multiplier']:g}, backbone x{self._backbone_lr_multiplier:g})."
        )
        return scheduled_optimizer(trainer, "adamw", self._parameter_groups(), settings["warmup"], self._gradient_clip)

    @override
    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.clip_gradients(optimizer, self._gradient_clip, gradient_clip_algorithm)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in batch_norms(self) if self.hparams["freeze_bn"] else []:
            norm.eval()
        return self

    @override
    def forward(self, images: list[Tensor]) -> list[Boxes]:
        """Return "boxes" [N, 4], "scores" [N] and "labels" [N] for each of `images` [3, H, W], which are from 0 to 1.

        Boxes are corners in the image's pixels, the most confident first. Labels count from 0. It needs `eval()` mode.
        """
        return self._family.detect(self.network, images)

    @override
    def training_step(self, batch: DetectionBatch, batch_idx: int) -> Tensor:
        loss = self._family.loss(self.network, *batch)
        self.log("train/loss", loss, batch_size=len(batch[0]))
        return loss

    @override
    def validation_step(self, batch: DetectionBatch, batch_idx: int) -> dict[str, list[Result]]:
        results = list(map(Result.of, self(batch[0]), batch[1]))
        self._results += results
        return {"results": results}

    @override
    def test_step(self, batch: DetectionBatch, batch_idx: int) -> dict[str, list[Result]]:
        return self.validation_step(batch, batch_idx)

    @override
    def predict_step(self, batch: DetectionBatch, batch_idx: int) -> list[Boxes]:
        return self(batch[0])

    @override
    def on_validation_epoch_start(self) -> None:
        self._results = []  # an interrupted evaluation leaves some behind

    @override
    def on_validation_epoch_end(self) -> None:
        shares, self._results = Ranks(self.trainer.world_size > 1).gather(self._results), []
        scores = mean_average_precision([result for share in shares for result in share])
        split = "test" if self.trainer.testing else "val"
        self._log_scores({f"{split}/{name}": value for name, value in scores.items()}, sync_dist=True)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    @override
    def _rebuilding_arguments(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "network_args": self._family.arguments_of(self.network)}

    @property
    def _backbone_lr_multiplier(self) -> float:
        asked = self.hparams["backbone_lr_multiplier"]
        return self._family.backbone_lr_multiplier if asked is None else asked

    @property
    def _gradient_clip(self) -> float | None:
        asked = self.trainer.gradient_clip_val
        return self._family.gradient_clip if asked is None else asked

    def _family_at(self, image_size: int) -> Family:
        shape = {name: self.hparams[name] for name in ("architecture", "backbone", "fpn_channels")}
        family = Detr if shape["architecture"] == "detr" else Torchvision
        return family(**shape, network_args=self.hparams["network_args"] or {}, image_size=image_size)

    def _build(self, num_classes: int) -> None:
        self.num_classes = num_classes
        network = self._family.create(num_classes, self.hparams["pretrained"], self.hparams["weights"])
        self.network = network.to(memory_format=torch.channels_last)
        if not self._backbone_lr_multiplier:
            self.network.get_submodule(self._family.backbone_name).requires_grad_(False)
        self.train(self.training)

    def _parameter_groups(self) -> Groups:
        settings, part = self.hparams, self.network.get_submodule
        head = dict.fromkeys(part(self._family.class_layer).parameters(), settings["head_lr_multiplier"])
        multipliers = dict.fromkeys(part(self._family.backbone_name).parameters(), self._backbone_lr_multiplier) | head
        lrs = {each: settings["lr"] * multipliers.get(each, 1.0) for each in self.network.parameters()}
        return parameter_groups(lrs, settings["weight_decay"], {each for each in lrs if each.ndim <= 1}, apart=head)
