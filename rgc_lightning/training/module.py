"""What the classifier and the detector share: their link to the data module, and checkpoints that rebuild them."""

import inspect
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, override

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from rgc_lightning.images import format_1
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.provenance import Provenance
from rgc_lightning.images.spec import InputSpec
from rgc_lightning.training.checkpoints import FORMAT_VERSION, METADATA_KEY, check_format, kind_of, read_checkpoint
from rgc_lightning.training.curve import ValidationCurve
from rgc_lightning.training.device_cache import DeviceCache
from rgc_lightning.training.evaluation import Evaluation
from rgc_lightning.training.sync_batchnorm import use_timm_sync_batchnorm


class FineTuneModule(LightningModule, ABC):
    """A pretrained network that is built once the data has named the classes.

    Attributes:
        kind: The import path of the built-in model that this is, or derives from.
        score: The validation metric by which checkpoints and arms are ranked; higher is better.
        data_class: The data module that the commands pair it with.
        evaluation_class: What writes the report of `validate` and `test`.
        provenance: The data of a loaded checkpoint, which lets a data module repeat its split.
        decoding: How the training images were read, and so how later ones must be.
    """

    kind: ClassVar[str]
    score: str
    data_class: ClassVar[type[SplitDataModule]]
    evaluation_class: type[Evaluation]

    network: nn.Module
    num_classes: int
    class_names: list[str] | None
    provenance: Provenance | None = None
    decoding: Decoding | None = None

    @abstractmethod
    def best_precision(self, device: torch.device) -> str:
        """Return the Trainer precision at which the network runs fastest on `device`."""

    @abstractmethod
    def build_for(self, data: Any) -> None:
        """Build the network for a `data_class`, or check that the existing network suits it."""

    @abstractmethod
    def _rebuilding_arguments(self) -> dict[str, Any]:
        """Return the arguments to change, beside the classes and the weights, to rebuild with no download."""

    def input_spec(self) -> InputSpec:
        """Return what the model needs of its data module."""
        return InputSpec(self.class_names, provenance=self.provenance, decoding=self.decoding)

    def read_task(self, data: Any) -> None:
        """List the files of a `data_class`, whose labels settle `score` and `evaluation_class`. Nothing is decoded."""
        data.configure(self.input_spec())
        _ = data.listing

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Return a checkpoint's model on the CPU, ready to predict. Nothing is downloaded, and no code in it runs."""
        return cls.from_checkpoint(read_checkpoint(path), path)

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: str | Path) -> Self:
        """Do what `load` does, with a `checkpoint` that was already read from `path`."""
        built_in = cls.kind.rpartition(".")[2]
        if kind_of(checkpoint) != cls.kind:
            raise ValueError(f"{path} is not the checkpoint of an {built_in}.")
        arguments = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]
        arguments |= {"compile": False} if "compile" in arguments else {}
        if cls.__name__ == built_in and (extra := arguments.keys() - inspect.signature(cls).parameters.keys()):
            raise ValueError(f"{path} is of a subclass, which takes {sorted(extra)}. Use the script that trained it.")
        model = cls(**arguments)
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        return model.eval()

    @property
    def label_names(self) -> list[str]:
        """The class names, or the classes' numbers if only their count was given."""
        return self.class_names or [str(index) for index in range(self.num_classes)]

    @override
    def configure_callbacks(self) -> list[Callback]:
        self._configure_data()  # here, because no other hook of the model runs before the data module decodes
        present = {type(callback) for callback in self.trainer.callbacks}  # type: ignore[attr-defined]
        wanted = self._fit_callbacks() if self.trainer.state.fn == "fit" else []
        return [callback for callback in wanted if type(callback) not in present]

    @override
    def configure_model(self) -> None:
        if trainer := self._attached_trainer():
            use_timm_sync_batchnorm(trainer)
        # Lightning makes the accelerator the default device in this hook. There a seed would draw other weights, and a
        # rank that first opens the data here would put its labels and crops on the wrong device.
        with torch.device("cpu"):
            if data := self._attached_data():
                self.build_for(data)
                self.class_names = data.class_names
                if self.trainer.state.fn == "fit":
                    data.dataset("train")

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[METADATA_KEY] = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "class_names": self.label_names,
            "decoding": asdict(self.decoding or Decoding()),
        }
        rebuilt = {
            "num_classes": self.num_classes,
            "class_names": self.class_names,
            "pretrained": False,
            "weights": None,
        }
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = dict(self.hparams) | rebuilt | self._rebuilding_arguments()

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint)
        saved = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["class_names"]
        if saved and self.class_names and saved != self.class_names:
            raise ValueError(
                "The data's classes are not the checkpoint's. Build the model with `load_from_checkpoint`."
            )
        self.provenance = Provenance.find(checkpoint)
        self.decoding = Decoding(**checkpoint[METADATA_KEY].get("decoding", format_1.DECODING))
        self._configure_data()

    @override
    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, DeviceCache):
                optimizer_closure = partial(callback.run, optimizer_closure)
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)

    def _fit_callbacks(self) -> list[Callback]:
        return [ValidationCurve(), DeviceCache()]

    def _attached_trainer(self) -> Trainer | None:
        """Return None where `trainer` would raise, as when `load_from_checkpoint` configures the model."""
        with suppress(RuntimeError):
            return self.trainer
        return None

    def _configure_data(self) -> Any:
        """Give the Trainer's data module the model's `input_spec`, and return that data module if it takes one."""
        data = getattr(self._attached_trainer(), "datamodule", None)
        if not isinstance(data, self.data_class):
            return None
        data.configure(self.input_spec())
        return data

    def _attached_data(self) -> Any:
        """Return the Trainer's data module if it is a `data_class`, whose classes must then suit the network."""
        if (data := self._configure_data()) is None:
            if self._attached_trainer() and not hasattr(self, "network"):
                raise ValueError(
                    f"Pass `num_classes` to {type(self).__name__}, or fit it with the data module "
                    f"{self.data_class.__name__}."
                )
            return None
        if hasattr(self, "network") and data.num_classes != self.num_classes:
            raise ValueError(f"The model has {self.num_classes} classes, but the data has {data.num_classes}.")
        self.decoding = data.decoding
        return data

    def _log_scores(self, metrics: dict[str, Any], **options: Any) -> None:
        # In a fit, `ValidationCurve` sends them to the loggers.
        self.log_dict(metrics, prog_bar=True, logger=False if self.trainer.state.fn == "fit" else None, **options)
