"""The LightningModule that trains a gated softmax on flat rows."""

from typing import Any, Literal, get_args, override

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from rgc_lightning.arguments import expect, expect_one_of
from rgc_lightning.console import say
from rgc_lightning.devices import is_host
from rgc_lightning.gated_softmax.rbm import pretrain_rbms
from rgc_lightning.layers.gated_softmax import GatedSoftmax
from rgc_lightning.training.optimization import parameter_groups, scheduled_optimizer

OptimizerName = Literal["adamw", "sgd", "lbfgs"]


class GatedSoftmaxClassifier(LightningModule):
    """Pretrains one RBM for each class, then maximises the likelihood of the labels.

    Batches are `(inputs [N, ...], labels [N])`; each input is flattened.

    Args:
        in_features: Numbers in one input.
        num_classes: Number of classes.
        hidden: Number of hidden units.
        factors: Number of filters that the classes share. None gives each class its own.
        hidden_bias: Where the hidden biases start. Below zero most gates start shut, and learn sparser features.
        center: Whether to subtract the mean training input from every input.
        pretrain_steps: Steps of RBM pretraining, which needs inputs between 0 and 1. 0 turns it off.
        pretrain_lr: AdamW's learning rate in pretraining.
        pretrain_weight_decay: AdamW's weight decay in pretraining.
        pretrain_persistent: Persistent contrastive divergence, or CD-1.
        optimizer: "adamw" and "sgd" follow a cosine schedule. "lbfgs" needs the training set as one batch, and makes
            up to 20 iterations an epoch.
        lr: The peak learning rate. L-BFGS finds its own by line search.
        weight_decay: Decoupled for AdamW, otherwise the coefficient of half the squared weights. Biases have none.
        dropout: The probability of dropping an input in training.
    """

    mean: Tensor
    initialized: Tensor

    def __init__(
        self,
        in_features: int = 784,
        num_classes: int = 10,
        hidden: int = 56,
        factors: int | None = None,
        hidden_bias: float = -4.0,
        center: bool = True,
        pretrain_steps: int = 0,
        pretrain_lr: float = 3e-3,
        pretrain_weight_decay: float = 1.0,
        pretrain_persistent: bool = True,
        optimizer: OptimizerName = "adamw",
        lr: float = 1e-2,
        weight_decay: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        expect_one_of(get_args(OptimizerName), optimizer=optimizer)
        expect("at least 0 and under 1", dropout=dropout)
        if optimizer == "lbfgs" and dropout:
            raise ValueError("The line search of L-BFGS needs a loss without noise. Set dropout=0, or use AdamW.")
        self.save_hyperparameters()
        self.layer = GatedSoftmax(in_features, num_classes, hidden, factors)
        torch.nn.init.constant_(self.layer.hidden_bias, hidden_bias)
        self.register_buffer("mean", torch.zeros(in_features))
        # A buffer travels with the weights, so neither a resume nor `load_from_checkpoint` pretrains over them.
        self.register_buffer("initialized", torch.tensor(False))
        self.val_acc = MulticlassAccuracy(num_classes, average="micro", validate_args=False)
        self.test_acc = self.val_acc.clone()

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [N, ...] to logits [N, C]."""
        rows = self._flatten(inputs) - self.mean
        if self.training and (dropout := self.hparams["dropout"]):
            rows = rows * (torch.rand_like(rows) >= dropout) / (1 - dropout)  # on a CPU, faster than F.dropout
        return self.layer(rows)

    @override
    def on_train_start(self) -> None:
        is_one_batch = self.trainer.num_training_batches == self.trainer.world_size == 1
        if self.hparams["optimizer"] == "lbfgs" and not is_one_batch:
            raise ValueError("L-BFGS needs the whole training set in one batch. Use batch_size=None and one device.")
        if not self.initialized and (self.hparams["center"] or self.hparams["pretrain_steps"] > 0):
            self._initialize()
        self.initialized.fill_(True)

    @override
    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.trainer.predicting and is_host(batch[1].device):  # on the device, the check would wait for it
            self._check_labels(batch[1])
        return batch

    @override
    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, labels = batch
        loss = F.cross_entropy(self(inputs), labels)
        self.log("train/loss", loss)  # not in the progress bar, which would wait for the GPU
        if self.hparams["optimizer"] == "lbfgs":
            loss = loss + self.hparams["weight_decay"] / 2 * sum(weight.square().sum() for weight in self._weights())
        return loss

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._evaluate(batch, "val", self.val_acc)

    @override
    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._evaluate(batch, "test", self.test_acc)

    @override
    def predict_step(self, batch: tuple[Tensor, ...] | Tensor) -> Tensor:
        """Return the class probabilities [N, C]."""
        return self(batch if isinstance(batch, Tensor) else batch[0]).softmax(dim=-1)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.hparams["optimizer"] == "lbfgs":
            return torch.optim.LBFGS(self.parameters(), history_size=10, line_search_fn="strong_wolfe")
        settings, trainer = self.hparams, self.trainer
        lrs, biases = dict.fromkeys(self.parameters(), settings["lr"]), {self.layer.bias, self.layer.hidden_bias}
        groups = parameter_groups(lrs, settings["weight_decay"], no_decay=biases, apart=biases)
        return scheduled_optimizer(trainer, settings["optimizer"], groups, 0.0, trainer.gradient_clip_val)

    def _initialize(self) -> None:
        """Take the mean of the training inputs, and pretrain on them."""
        loader = self.trainer.train_dataloader
        assert loader is not None
        inputs, labels = (torch.cat(column).to(self.device) for column in zip(*loader, strict=True))
        rows = self._flatten(inputs)
        self._check_labels(labels)
        if self.trainer.world_size > 1:
            gather = self.trainer.strategy.all_gather
            rows, labels = gather(rows).flatten(0, 1), gather(labels).flatten()
        if self.hparams["center"]:
            self.mean.copy_(rows.mean(dim=0))
            # A solved linear head keeps its logits. A fresh layer's is zero.
            self.layer.bias.data += self.layer.weight.data @ self.mean
        if (steps := self.hparams["pretrain_steps"]) > 0:
            say(f"Pretraining {self.layer.num_classes} RBMs on {len(rows)} rows for {steps} steps.")
            options = {name: self.hparams[f"pretrain_{name}"] for name in ("lr", "weight_decay", "persistent")}
            pretrain_rbms(self.layer, rows, labels, steps, center=self.mean, **options)
            # Each rank drew its own samples, and DDP keeps weights equal only if they start equal.
            # From the CPU, because a pickled GPU tensor would open rank 0's GPU in every process.
            state = {name: value.cpu() for name, value in self.layer.state_dict().items()}
            self.layer.load_state_dict(self.trainer.strategy.broadcast(state))

    def _evaluate(self, batch: tuple[Tensor, Tensor], stage: str, accuracy: Metric) -> None:
        inputs, labels = batch
        logits = self(inputs)
        self.log(f"{stage}/loss", F.cross_entropy(logits, labels), batch_size=len(labels), sync_dist=True)
        accuracy.update(logits, labels)
        self.log(f"{stage}/acc", accuracy, prog_bar=True)

    def _weights(self) -> list[Tensor]:
        return [parameter for name, parameter in self.layer.named_parameters() if not name.endswith("bias")]

    def _flatten(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(start_dim=1)
        if rows.shape[1] != len(self.mean):
            raise ValueError(f"The inputs have {rows.shape[1]} features, but `in_features` is {len(self.mean)}.")
        return rows

    def _check_labels(self, labels: Tensor) -> None:
        if labels.max() >= self.layer.num_classes:
            raise ValueError(f"The data has the label {labels.max()}, but `num_classes` is {self.layer.num_classes}.")
