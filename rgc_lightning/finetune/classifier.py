"""The LightningModule."""

import inspect
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from timm.models import get_model_args
from torch import Tensor, nn
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy
from typing_extensions import override

from rgc_lightning.callback.console import say
from rgc_lightning.finetune import network as networks
from rgc_lightning.finetune import optimization
from rgc_lightning.finetune.checkpoints import FORMAT_VERSION, METADATA_KEY, check_format, read_checkpoint
from rgc_lightning.finetune.curve import ValidationCurve
from rgc_lightning.finetune.data.module import ImageDataModule
from rgc_lightning.finetune.data.preprocessing import Preprocessing
from rgc_lightning.finetune.data.provenance import Provenance
from rgc_lightning.finetune.ema import RampedAverage
from rgc_lightning.finetune.mixing import mix
from rgc_lightning.finetune.optimization import OptimizerName


class ImageClassifier(LightningModule):
    """A timm backbone with a new head, trained with a warm-up and a cosine schedule.

    Args:
        backbone: Any timm model name.
        num_classes: Needed only without an `ImageDataModule`, which supplies the classes and the image size.
        class_names: The classes in the order of the logits, in place of `num_classes`.
        image_size: Needed only without an `ImageDataModule`, by backbones that are built for one size.
        pretrained: Start from timm's pretrained weights.
        weights: A local file of backbone weights, or an earlier run's checkpoint, to start from instead.
        backbone_args: More arguments for `timm.create_model`, such as drop_path_rate.
        optimizer: AdamW, or SGD with momentum 0.9.
        lr: The peak learning rate. By default it follows from the size of the pretrained weights.
        weight_decay: By default 0.05 for AdamW and 0.0005 for SGD. Biases and norms have none.
        warmup: Share of the steps in which the rate rises.
        head_lr_multiplier: The head's rate over the backbone's.
        layer_decay: Each layer's rate over that of the layer after it.
        label_smoothing: Share of each training label that is spread over all classes.
        mixup: Alpha of mixup; 0 for none.
        cutmix: Alpha of cutmix; 0 for none.
        ema: Decay of a moving average of the weights, such as 0.999, which is then validated and saved.
        class_weights: "balanced", or a weight in the loss for each class.
        freeze_bn: Keep BatchNorm's pretrained running statistics.
        freeze_backbone: Train only the head. With RGC that takes no epochs.
        gated_hidden: Use a gated softmax head with this many hidden units.
        gated_factors: Factors of that head; by default it is not factored.
        compile: Run the backbone through `torch.compile`, which pays on long runs.
    """

    network: nn.Module
    preprocessing: Preprocessing

    def __init__(
        self,
        backbone: str = "resnet18",
        num_classes: int | None = None,
        class_names: list[str] | None = None,
        image_size: int | None = None,
        pretrained: bool = True,
        weights: str | None = None,
        backbone_args: dict[str, Any] | None = None,
        optimizer: OptimizerName = "adamw",
        lr: float | None = None,
        weight_decay: float | None = None,
        warmup: float = 0.1,
        head_lr_multiplier: float = 1.0,
        layer_decay: float = 1.0,
        label_smoothing: float = 0.1,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        ema: float | None = None,
        class_weights: Literal["balanced"] | list[float] | None = None,
        freeze_bn: bool = False,
        freeze_backbone: bool = False,
        gated_hidden: int | None = None,
        gated_factors: int | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        for name in ("warmup", "layer_decay", "label_smoothing", "ema"):
            if not 0 <= (self.hparams[name] or 0) <= 1:
                raise ValueError(f"Expected `{name}` to be from 0 to 1, got {self.hparams[name]}.")
        for name in ("lr", "weight_decay", "head_lr_multiplier", "mixup", "cutmix"):
            if not (self.hparams[name] or 0) >= 0:
                raise ValueError(f"Expected `{name}` to be at least 0, got {self.hparams[name]}.")
        if optimizer not in optimization.WEIGHT_DECAY:
            raise ValueError(f'Expected `optimizer` to be "adamw" or "sgd", got {optimizer!r}.')
        self.class_names = class_names
        self.provenance: Provenance | None = None  # lets a data module repeat a loaded checkpoint's split
        self.preprocessing = Preprocessing.from_timm(self.outline.pretrained_cfg, image_size)
        self.register_buffer("loss_weights", None, persistent=False)
        if count := len(class_names or ()) or num_classes:
            self._build(count)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Return a checkpoint's model on the CPU, ready to predict. Nothing is downloaded, and no code in it runs."""
        checkpoint = read_checkpoint(path)
        if METADATA_KEY not in checkpoint:
            raise ValueError(f"{path} is not the checkpoint of an ImageClassifier.")
        arguments = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] | {"compile": False}
        if cls is ImageClassifier and (extra := arguments.keys() - inspect.signature(cls).parameters.keys()):
            raise ValueError(f"{path} is of a subclass, which takes {sorted(extra)}. Use the script that trained it.")
        model = cls(**arguments)
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        return model.eval()

    @property
    def label_names(self) -> list[str]:
        """The class names, or the classes' numbers if only their count was given."""
        return self.class_names or [str(index) for index in range(self.num_classes)]

    @cached_property
    def outline(self) -> Any:
        """The backbone without weights. It is not a submodule."""
        return networks.outline(self.hparams["backbone"], self.hparams["backbone_args"] or {})

    def preprocessing_at(self, image_size: int | None) -> Preprocessing:
        return replace(self.preprocessing, size=image_size or self.preprocessing.size)

    @override
    def configure_model(self) -> None:
        data = getattr(self._trainer, "datamodule", None)
        if not isinstance(data, ImageDataModule):
            if self._trainer and not hasattr(self, "network"):
                raise ValueError("Pass `num_classes` to ImageClassifier, or fit it with an ImageDataModule.")
            return
        built_for, self.preprocessing = self.preprocessing.size, data.preprocessing
        if not hasattr(self, "network"):
            self._build(data.num_classes)
        elif data.num_classes != self.num_classes:
            raise ValueError(f"The model has {self.num_classes} classes, but the data has {data.num_classes}.")
        elif built_for != self.preprocessing.size and self.outline.pretrained_cfg.get("fixed_input_size"):
            raise ValueError(f"This backbone was built for {built_for} px images, not {self.preprocessing.size} px.")
        self.class_names = data.class_names

    @override
    def configure_callbacks(self) -> list[Callback]:
        decay, trainer = self.hparams["ema"], self.trainer
        wanted = [ValidationCurve(), *([RampedAverage(decay, trainer.strategy.root_device)] if decay else [])]
        present = {type(callback) for callback in trainer.callbacks}  # type: ignore[attr-defined]
        return [callback for callback in wanted if type(callback) not in present and trainer.state.fn == "fit"]

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings, trainer = self.hparams, self.trainer
        self.loss_weights = self._loss_weights()
        name = settings["optimizer"]
        if settings["lr"] is None:
            settings["lr"] = optimization.default_learning_rate(self.network, name)
        decay = optimization.WEIGHT_DECAY[name] if settings["weight_decay"] is None else settings["weight_decay"]
        groups = optimization.parameter_groups(
            self.network, settings["lr"], decay, settings["layer_decay"], settings["head_lr_multiplier"]
        )
        # A fused optimiser unscales fp16 gradients itself, so Lightning refuses to clip them beforehand.
        fused = not (trainer.gradient_clip_val and trainer.precision == "16-mixed")
        optimizer = optimization.create_optimizer(name, groups, fused)
        steps = trainer.estimated_stepping_batches if trainer.max_epochs != 0 else 0
        say(
            f"{settings['backbone']} at {self.preprocessing.size} px, {trainer.precision}: {steps} steps of "
            f"{type(optimizer).__name__}, learning rate {settings['lr']:g} (head x{settings['head_lr_multiplier']:g}), "
            f"weight decay {decay:g}."
        )
        schedule = optimization.warmup_cosine(optimizer, steps, settings["warmup"])
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if hasattr(self, "network"):
            frozen = networks.batch_norms(self.network) if self.hparams["freeze_bn"] else []
            for module in [self.network] if self.hparams["freeze_backbone"] else frozen:
                module.eval()
        return self

    @override
    def forward(self, images: Tensor) -> Tensor:
        """Return logits [B, K] for normalised `images` [B, 3, H, W]."""
        return self.network(images)

    @override
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        if self.training:
            images, labels = mix(images, labels, self.num_classes, self.hparams["mixup"], self.hparams["cutmix"])
        logits = self(images)
        weights = None if self.loss_weights is None else self.loss_weights.to(logits.dtype)
        loss = F.cross_entropy(logits, labels, weights, label_smoothing=self.hparams["label_smoothing"])
        self.log("train/loss", loss, batch_size=len(images))  # not in the progress bar, which would wait for the GPU
        return loss

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return self._evaluate("val", *batch)

    @override
    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return self._evaluate("test", *batch)

    @override
    def predict_step(self, batch: Tensor | tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        """Return class probabilities [B, K]."""
        return self(batch if isinstance(batch, Tensor) else batch[0]).float().softmax(1)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[METADATA_KEY] = {
            "format_version": FORMAT_VERSION,
            "class_names": self.label_names,
            "preprocessing": asdict(self.preprocessing),
        }
        # The arguments that rebuild this network from the checkpoint alone, with no download.
        rebuilt: dict[str, Any] = {"num_classes": self.num_classes, "class_names": self.class_names}
        rebuilt |= {"pretrained": False, "image_size": self.preprocessing.size, "weights": None}
        if ":" in self.hparams["backbone"]:  # the architecture is named in a hub's or a folder's configuration
            arguments = get_model_args(self.outline).items()
            rebuilt["backbone"] = self.outline.pretrained_cfg["architecture"]
            rebuilt["backbone_args"] = {
                key: value for key, value in arguments if key not in ("num_classes", "img_size")
            }
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = dict(self.hparams) | rebuilt

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint)
        saved = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["class_names"]
        if saved and self.class_names and saved != self.class_names:
            raise ValueError(
                "The data's classes are not the checkpoint's. Build the model with `load_from_checkpoint`."
            )
        self.preprocessing = Preprocessing(**checkpoint[METADATA_KEY]["preprocessing"])
        self.provenance = Provenance.read(checkpoint.get(ImageDataModule.__qualname__))

    def _build(self, num_classes: int) -> None:
        settings, self.num_classes = self.hparams, num_classes
        arguments = {**(settings["backbone_args"] or {}), "num_classes": num_classes}
        if self.outline.pretrained_cfg.get("fixed_input_size"):
            arguments["img_size"] = self.preprocessing.size
        self.network = networks.create_network(
            settings["backbone"], settings["pretrained"], settings["weights"], arguments
        )
        if settings["gated_hidden"]:
            networks.install_gated_head(self.network, settings["gated_hidden"], settings["gated_factors"])
        if settings["freeze_backbone"]:
            head = networks.head_parameters(self.network)
            for parameter in self.network.parameters():
                parameter.requires_grad_(parameter in head)
        if settings["compile"]:
            self.network.compile()
        self.accuracy = MulticlassAccuracy(num_classes, average="micro", validate_args=False)
        self.mean_loss = MeanMetric(nan_strategy="disable")  # `sync_dist` rounds the row count of uneven ranks
        self.train(self.training)

    def _evaluate(self, split: str, images: Tensor, labels: Tensor) -> Tensor:
        logits = self(images).float()
        self.accuracy.update(logits, labels)
        self.mean_loss.update(F.cross_entropy(logits, labels, reduction="none"))
        metrics = {f"{split}/acc": self.accuracy, f"{split}/loss": self.mean_loss}
        # In a fit, `ValidationCurve` sends them to the loggers.
        self.log_dict(metrics, prog_bar=True, logger=False if self.trainer.state.fn == "fit" else None)
        return logits

    def _loss_weights(self) -> Tensor | None:
        weights = self.hparams["class_weights"]
        if weights == "balanced":
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            if not isinstance(data, ImageDataModule):
                raise ValueError('class_weights="balanced" needs an ImageDataModule. Pass a list of weights instead.')
            counts = data.dataset("train").targets.bincount(minlength=self.num_classes)
            # A class with no image gets none, or label smoothing would pull every row towards it.
            weights = (counts.sum() / counts.count_nonzero() / counts).nan_to_num(posinf=0).tolist()
        if weights is not None and len(weights) != self.num_classes:
            raise ValueError(f"Expected {self.num_classes} `class_weights`, one for each class, got {len(weights)}.")
        return None if weights is None else torch.tensor(weights, device=self.device)
