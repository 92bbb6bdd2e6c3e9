"""The LightningModule."""

import math
from dataclasses import asdict
from functools import cached_property
from typing import Any, Literal, Self, override

import timm
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from rgc_lightning.arguments import expect, expect_one_of
from rgc_lightning.console import say
from rgc_lightning.devices import is_host
from rgc_lightning.finetune import network as networks
from rgc_lightning.finetune import optimization
from rgc_lightning.finetune.batch_norm import has_statistics, rebase_norms
from rgc_lightning.finetune.datamodule import ImageDataModule
from rgc_lightning.finetune.earlier_run import EarlierRun
from rgc_lightning.finetune.mixing import MixupCutMix
from rgc_lightning.finetune.multilabel import Multilabel
from rgc_lightning.finetune.objective import Multiclass, Objective
from rgc_lightning.finetune.regression import Regression
from rgc_lightning.finetune.solve_again import SolveAgain
from rgc_lightning.images.listing import Task, examples
from rgc_lightning.images.preprocessing import Preprocessing
from rgc_lightning.images.spec import InputSpec
from rgc_lightning.training.checkpoints import METADATA_KEY, check_format
from rgc_lightning.training.ema import RampedAverage
from rgc_lightning.training.module import FineTuneModule
from rgc_lightning.training.network import batch_norms, best_precision, meta_model
from rgc_lightning.training.optimization import OptimizerName, planned_steps, scheduled_optimizer

OBJECTIVES: dict[Task, Any] = {"multiclass": Multiclass, "multilabel": Multilabel, "regression": Regression}


class ImageClassifier(FineTuneModule):
    """A timm backbone with a new head for classes, labels or numbers, trained with a warm-up and a cosine schedule.

    Args:
        backbone: Any timm model name.
        num_classes: Needed only without an `ImageDataModule`, which supplies the classes and the image size.
        class_names: The classes in the order of the logits, in place of `num_classes`.
        image_size: Needed only without an `ImageDataModule`, by backbones that are built for one size.
        pretrained: Start from timm's pretrained weights.
        weights: A file of backbone weights to start from instead, or a run's checkpoint, with its head and split.
        backbone_args: More arguments for `timm.create_model`, such as drop_path_rate.
        optimizer: AdamW, or SGD with momentum 0.9.
        lr: The peak learning rate. By default it follows from the size of the pretrained weights and from the steps.
        weight_decay: By default 0.05 for AdamW and 0.0005 for SGD. Biases and norms have none.
        warmup: Share of the steps in which the rate rises.
        head_lr_multiplier: The head's rate over the backbone's. By default 1 to 4, as that rate is lowered.
        layer_decay: Each layer's rate over that of the layer after it.
        label_smoothing: Share of each training label that is spread over all classes. Only for multiclass.
        mixup: Alpha of mixup; 0 for none.
        cutmix: Alpha of cutmix; 0 for none.
        ema: Decay of a moving average of the weights, such as 0.999, which is then validated and saved.
        class_weights: "balanced", or a weight in the loss for each class; for multilabel, of its positive images.
        freeze_bn: Keep BatchNorm's pretrained running statistics.
        freeze_backbone: Train only the head. With RGC that takes no epochs.
        gated_hidden: Use a gated softmax head with this many hidden units.
        gated_factors: Factors of that head; by default it is not factored.
        compile: Run the backbone through `torch.compile`, which pays on long runs.
        task: Needed only without an `ImageDataModule`, if it is not "multiclass".
        multi_depth: Let the head read the backbone's blocks as well as its last layer. It exports as ONNX only.
        rebase_bn: Before training, move BatchNorm's statistics to the data's, keeping the pretrained features.
        solve_again: With RGC, solve the head again after the last step. By default if multi-depth, or under 160 steps.
    """

    kind = "rgc_lightning.finetune.ImageClassifier"
    score = Multiclass.score
    data_class = ImageDataModule
    evaluation_class = Multiclass.evaluation_class

    preprocessing: Preprocessing
    objective: Objective
    absent_classes: tuple[str, ...] = ()  # that only the checkpoint named by `weights` has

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
        head_lr_multiplier: float | None = None,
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
        task: Task | None = None,
        multi_depth: bool = False,
        rebase_bn: bool = True,
        solve_again: bool | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        expect("from 0 to 1", warmup=warmup, layer_decay=layer_decay, label_smoothing=label_smoothing, ema=ema)
        expect("at least 0", lr=lr, weight_decay=weight_decay, head_lr_multiplier=head_lr_multiplier)
        expect("at least 0", mixup=mixup, cutmix=cutmix)
        expect_one_of(tuple(optimization.TITLES), optimizer=optimizer)
        expect_one_of((None, *OBJECTIVES), task=task)
        self.class_names, self.task = class_names, task
        self.preprocessing = Preprocessing.from_timm(self.meta_model.pretrained_cfg, image_size)
        self._earlier = EarlierRun.find(weights, self.kind)
        if self._earlier:
            self.provenance, self.decoding = self._earlier.provenance, self._earlier.decoding
            self.preprocessing = self._earlier.preprocessing(self.preprocessing, image_size)
        if count := len(class_names or ()) or num_classes:
            self._build(count)

    @cached_property
    def meta_model(self) -> Any:
        """The backbone without weights. It is not a submodule."""
        return meta_model(self.hparams["backbone"], self.hparams["backbone_args"] or {})

    @override
    def input_spec(self) -> InputSpec:
        return super().input_spec()._replace(preprocessing=self.preprocessing, task=self.task)

    @override
    def read_task(self, data: ImageDataModule) -> None:
        super().read_task(data)
        if self.task is None:
            self.task = data.task
            if hasattr(self, "network"):
                self._build_objective()
        if self._earlier and not hasattr(self, "network") and not self.class_names:
            self.class_names = self._earlier.classes_for(data)
            self.absent_classes = tuple(name for name in self.class_names if name not in data.class_names)
            data.configure(self.input_spec())
        if self.hparams["gated_hidden"] and self.task != "multiclass":
            raise ValueError(f"A gated softmax head gives one class for each image, but the task is {self.task}.")
        self.score, self.evaluation_class = OBJECTIVES[self.task].score, OBJECTIVES[self.task].evaluation_class

    @override
    def best_precision(self, device: torch.device) -> str:
        return best_precision(self.meta_model, device)

    @override
    def configure_model(self) -> None:
        super().configure_model()
        if (trainer := self._attached_trainer()) and trainer.state.fn == "fit":
            self._adapt_objective(trainer.datamodule)  # type: ignore[attr-defined]  # before an EMA copies the model
            for metric in self.objective.metrics.values():
                metric.reset()  # an earlier `validate` leaves inference tensors, which `fit` could not update

    @override
    def build_for(self, data: ImageDataModule) -> None:
        self.read_task(data)
        built_for, self.preprocessing = self.preprocessing.size, data.preprocessing
        if not hasattr(self, "network"):
            self._build(data.num_classes)
        elif built_for != self.preprocessing.size and self.meta_model.pretrained_cfg.get("fixed_input_size"):
            raise ValueError(f"This backbone was built for {built_for} px images, not {self.preprocessing.size} px.")

    @override
    def _fit_callbacks(self) -> list[Callback]:
        averages = [RampedAverage(self.hparams["ema"])] if self.hparams["ema"] else []
        return [*super()._fit_callbacks(), *averages, SolveAgain()]

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings, trainer = self.hparams, self.trainer
        name = settings["optimizer"]
        batch_statistics = bool(batch_norms(self.network)) and not settings["freeze_bn"]
        # An untrained network has no features worth keeping, unless an earlier run has solved a head for them.
        rebases = settings["rebase_bn"] and (self._earlier or has_statistics(self.network))
        # A short run's lower learning rate goes with rebased norms. A trial step stands for a run of any length.
        follows_steps = settings["lr"] is None and rebases and not trainer.fast_dev_run  # type: ignore[attr-defined]
        steps = (follows_steps and planned_steps(trainer)) or math.inf
        if settings["lr"] is None:
            settings["lr"] = optimization.default_learning_rate(self.network, name, batch_statistics, steps)
        if settings["head_lr_multiplier"] is None:
            settings["head_lr_multiplier"] = optimization.backbone_slowdown(name, batch_statistics, steps)
        if rebases and planned_steps(trainer) and not trainer.ckpt_path:
            rebase_norms(trainer, self.network)  # here, because this is the last hook before RGCHeadInit's
        self.choose_attention(trainer.precision)
        decay = optimization.WEIGHT_DECAY[name] if settings["weight_decay"] is None else settings["weight_decay"]
        groups = optimization.layerwise_groups(
            self.network, settings["lr"], decay, settings["layer_decay"], settings["head_lr_multiplier"]
        )
        schedule = (
            f": {planned_steps(trainer)} steps of {optimization.TITLES[name]}, learning rate {settings['lr']:g} "
            f"(head x{settings['head_lr_multiplier']:g}), weight decay {decay:g}"
        )
        network = f"{settings['backbone']} at {self.preprocessing.size} px, {trainer.precision}"
        say(f"{network}{schedule if planned_steps(trainer) else ''}.")
        return scheduled_optimizer(trainer, name, groups, settings["warmup"], trainer.gradient_clip_val)

    def choose_attention(self, precision: str) -> None:
        """Use the attention that is fastest at this Trainer `precision` on the model's device."""
        if is_host(self.device) and precision.startswith("bf16"):
            networks.unfuse_attention(self.network, self.preprocessing.size)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if hasattr(self, "network"):
            frozen = batch_norms(self.network) if self.hparams["freeze_bn"] else []
            for module in [self.network] if self.hparams["freeze_backbone"] else frozen:
                module.eval()
        return self

    @override
    def forward(self, images: Tensor) -> Tensor:
        """Return logits [B, K], or numbers in their own unit, for normalised `images` [B, 3, H, W]."""
        return self.objective(self.network(images))

    @override
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, targets = self.mixing(*batch)
        loss = self.objective.loss(self(images), targets)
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
        """Return probabilities or numbers [B, K]."""
        return self.objective.predictions(self(batch if isinstance(batch, Tensor) else batch[0]).float())

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[METADATA_KEY] |= {"preprocessing": asdict(self.preprocessing), **self.objective.settings()}

    @override
    def _rebuilding_arguments(self) -> dict[str, Any]:
        rebuilt: dict[str, Any] = {"image_size": self.preprocessing.size, "task": self.task or "multiclass"}
        if ":" in self.hparams["backbone"]:  # the architecture is named in a hub's or a folder's configuration
            arguments = timm.models.get_model_args(self.meta_model).items()
            rebuilt["backbone"] = self.meta_model.pretrained_cfg["architecture"]
            rebuilt["backbone_args"] = {
                key: value for key, value in arguments if key not in ("num_classes", "img_size")
            }
        return rebuilt

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint)
        self.preprocessing = Preprocessing(**checkpoint[METADATA_KEY]["preprocessing"])
        saved = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].get("task", "multiclass")
        if saved != (self.task or "multiclass"):
            raise ValueError(f"The checkpoint's task is {saved}. Build the model with `load_from_checkpoint`.")
        self.task = saved
        if "solve_again" not in checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]:  # a run of release 0.1 ends as it began
            self.hparams["solve_again"] = False
        self.objective.load_settings(checkpoint[METADATA_KEY])
        super().on_load_checkpoint(checkpoint)

    def _build(self, num_classes: int) -> None:
        settings, self.num_classes = self.hparams, num_classes
        arguments = {**(settings["backbone_args"] or {}), "num_classes": num_classes}
        if self.meta_model.pretrained_cfg.get("fixed_input_size"):
            arguments["img_size"] = self.preprocessing.size
        self.network = networks.create_network(
            settings["backbone"], settings["pretrained"], settings["weights"], arguments, settings["multi_depth"]
        )
        if settings["gated_hidden"]:
            networks.install_gated_head(self.network, settings["gated_hidden"], settings["gated_factors"])
        if settings["freeze_backbone"]:
            head = networks.head_parameters(self.network)
            for parameter in self.network.parameters():
                parameter.requires_grad_(parameter in head)
        if settings["compile"]:
            self.network.compile()
        self.mixing = MixupCutMix(num_classes, settings["mixup"], settings["cutmix"])
        self._build_objective()
        if self._earlier and self.class_names:
            is_kept = self._earlier.copy_head(self.network, self.objective, self.class_names, self.task or "multiclass")
            if self.absent_classes and not is_kept:
                raise ValueError(
                    f"Only the checkpoint's own head knows {examples(self.absent_classes)}, and this run has another "
                    "kind. Give --model.multi_depth the checkpoint's value, or add images of those classes."
                )
        self.train(self.training)

    def _build_objective(self) -> None:
        self.objective = OBJECTIVES[self.task or "multiclass"](self.num_classes, self.hparams["label_smoothing"])
        self.score, self.evaluation_class = self.objective.score, self.objective.evaluation_class

    def _evaluate(self, split: str, images: Tensor, targets: Tensor) -> Tensor:
        outputs = self(images).float()
        self.objective.update_metrics(outputs, targets)
        self._log_scores({f"{split}/{name}": metric for name, metric in self.objective.metrics.items()})
        return outputs

    def _adapt_objective(self, data: Any) -> None:
        weights = self.hparams["class_weights"]
        if isinstance(data, ImageDataModule):
            self.objective.adapt_to(targets := data.dataset("train").targets)
            weights = self.objective.balanced_weights(targets).tolist() if weights == "balanced" else weights
        if weights == "balanced":
            raise ValueError('class_weights="balanced" needs an ImageDataModule. Pass a list of weights instead.')
        if weights is not None and len(weights) != self.num_classes:
            raise ValueError(f"Expected {self.num_classes} `class_weights`, one for each class, got {len(weights)}.")
        self.objective.weights = None if weights is None else torch.tensor(weights, dtype=torch.get_default_dtype())
