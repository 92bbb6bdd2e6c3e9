"""The LightningCLI behind `fit`, `validate` and `test`."""

import json
import math
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from typing_extensions import override

from rgc_lightning.callback import RGCHeadInit
from rgc_lightning.devices import default_device
from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.output.console import say
from rgc_lightning.runs import classes, resume, tracking
from rgc_lightning.runs import folder as folders
from rgc_lightning.runs.help import ConciseHelp
from rgc_lightning.training.checkpoints import METADATA_KEY, AtomicCheckpointIO, read_checkpoint
from rgc_lightning.training.curve import ValidationCurve
from rgc_lightning.training.evaluation import Evaluation
from rgc_lightning.training.module import FineTuneModule

DEFAULT_EPOCHS = 10
_TRAINER_DEFAULTS = {
    "default_root_dir": str(folders.DEFAULT_ROOT),
    "devices": 1,
    "enable_model_summary": False,
    "log_every_n_steps": 10,
}


class FineTuneCLI(LightningCLI):
    """Parses `args` for `command` and builds the model, the data and the Trainer. `run` then runs the command.

    Args:
        command: "fit", "validate" or "test".
        args: The command line after the command.
        model_class: The model, unless a config names another.
        datamodule_class: The data, unless a config names another. By default the one that goes with the model.
        folder: The run's folder. By default a new one under `--trainer.default_root_dir`.
    """

    def __init__(
        self,
        command: str,
        args: Sequence[str],
        model_class: type[LightningModule] = ImageClassifier,
        datamodule_class: type[LightningDataModule] | None = None,
        folder: Path | None = None,
    ) -> None:
        if command not in ("fit", "validate", "test"):
            raise ValueError(f"Expected the command fit, validate or test, got {command!r}.")
        self.command, self._folder = command, folder
        early = classes.read_ahead(args)
        self._checkpoint: dict[str, Any] = {}
        self.checkpoint_path = None
        if "ckpt_path" in early:
            default = folders.LAST if command == "fit" else folders.BEST
            root = Path(early.get("root", folders.DEFAULT_ROOT))
            self.checkpoint_path = folders.find_checkpoint(early["ckpt_path"], root, default)
            self._checkpoint = read_checkpoint(self.checkpoint_path)
        self._stored = resume.stored_settings(self._checkpoint, command, model_class)
        # Classes are only open to choice where one is named, which keeps `--help` and config.yaml flat elsewhere.
        chosen = classes.named_in(self._stored) | {key: early[key] for key in classes.SECTIONS if key in early}
        model_class = classes.resolve(chosen.get("model")) or model_class
        partner = getattr(model_class, "data_class", ImageClassifier.data_class)
        datamodule_class = classes.resolve(chosen.get("data")) or datamodule_class or partner
        args = ["--config", json.dumps(self._stored, ensure_ascii=False), *args]
        if not {"-h", "--help"}.isdisjoint(args):  # a class that is open to choice shows no flags
            chosen, args = {}, ["--help"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            super().__init__(
                LightningModule if "model" in chosen else model_class,
                LightningDataModule if "data" in chosen else datamodule_class,
                save_config_callback=None,
                trainer_defaults=_TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={
                    "prog": f"rgc-lightning {command}",
                    "description": "Every Trainer argument is a --trainer.NAME flag; --print_config lists them all.",
                    "exit_on_error": False,
                    "formatter_class": ConciseHelp,
                },
                subclass_mode_model="model" in chosen,
                subclass_mode_data="data" in chosen,
                args=args,
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help='A checkpoint, a run\'s folder, "last" or "best".')
        parser.add_argument(
            "--init", type=Literal["rgc", "rand"], default="rgc", help="Start the head from rgc, or rand for random."
        )
        parser.add_argument(
            "--wandb",
            type=str | None,
            nargs="?",
            const=tracking.DEFAULT_PROJECT,
            help=f"Log to Weights & Biases, in this [ENTITY/]PROJECT or in {tracking.DEFAULT_PROJECT}.",
        )
        parser.add_argument("--group", type=str | None, help="The run's group in W&B.")
        parser.add_argument("--arm", type=str | None, help="What W&B groups the run by; --init if left out.")
        functions = {"reference", "dataloader", "get_labels", "forward"}
        parser.add_class_arguments(RGCHeadInit, "rgc", skip={*functions})

    @override
    def before_instantiate_classes(self) -> None:
        config = self.config
        config.ckpt_path = None  # so that config.yaml starts the run afresh
        for key in (resume.path_in(config, "data.root"), resume.path_in(config, "data.images")):
            if config.get(key):
                config[key] = str(Path(config[key]).expanduser().absolute())
        resume.drop_superseded(self._stored, config)
        self.chose_length = config.trainer.max_epochs is None and config.trainer.max_steps == -1
        if self.chose_length:
            is_closed_form = config.get(resume.path_in(config, "model.freeze_backbone")) and config.init == "rgc"
            config.trainer.max_epochs = 0 if is_closed_form else DEFAULT_EPOCHS
            if is_closed_form and config.rgc.max_samples == "auto":
                config.rgc.max_samples = None  # the pass is all the training there is
        self.settings: dict[str, Any] = yaml.safe_load(self.parser.dump(config, skip_unset=False))
        resume.refuse_changes(self._stored, self.settings, self.command)
        if self.command != "fit" and not self._checkpoint:
            raise ValueError(f'`{self.command}` needs --ckpt_path: a checkpoint, a run\'s folder, or "best".')
        if METADATA_KEY in self._checkpoint:
            for name, value in self._checkpoint[LightningModule.CHECKPOINT_HYPER_PARAMS_KEY].items():
                if name != "compile":
                    config[resume.path_in(config, f"model.{name}")] = value

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings, record = self.config_init.trainer, resume.run_record(self._checkpoint)
        if isinstance(self.datamodule, SplitDataModule):
            _ = self.datamodule.listing  # a mistake in the data should leave no run folder behind
            if saved := self._checkpoint.get(type(self.datamodule).__qualname__):
                self.datamodule.load_state_dict(saved)
        continued = self._continued_folder(record)
        self.folder = self._folder or continued or folders.new_folder(Path(settings.default_root_dir), self.command)
        run_id = record["id"] if continued else uuid.uuid4().hex[:12]

        self.curve = ValidationCurve()
        self.evaluation: Evaluation | None = None
        callbacks: list[Callback] = _as_list(settings.callbacks)
        if self.command == "fit":
            starts = self.config.init == "rgc" and not any(isinstance(each, RGCHeadInit) for each in callbacks)
            saves = settings.enable_checkpointing is not False and not settings.fast_dev_run
            run = folders.RunFolder(self.folder, self.curve, {"id": run_id, "settings": self.settings}, saves)
            callbacks = [self.curve, *([self.config_init.rgc] if starts else []), *callbacks, run]
        else:
            callbacks = [callback for callback in callbacks if not isinstance(callback, Checkpoint)]
        if isinstance(self.model, FineTuneModule) and isinstance(self.datamodule, self.model.data_class):
            self.evaluation = self.model.evaluation_class()
            callbacks.append(self.evaluation)
        if settings.enable_progress_bar is not False and not any("ProgressBar" in type(c).__name__ for c in callbacks):
            callbacks.append(TQDMProgressBar())  # the bar that the feature pass and the decoder use
        plugins = _as_list(settings.plugins) or [AtomicCheckpointIO()]
        return super().instantiate_trainer(
            callbacks=callbacks,
            logger=self._loggers(settings.logger, run_id) or False,
            plugins=plugins,
            precision=settings.precision or self._precision(),
            enable_checkpointing=self.command == "fit",
            default_root_dir=self.folder,
        )

    @property
    def wandb_project(self) -> str | None:
        asked = self.config.wandb or "false"
        return {"false": None, "true": tracking.DEFAULT_PROJECT}.get(asked.lower(), asked)

    def run(self) -> dict[str, Any]:
        """Run the command and return the contents of its metrics.json."""
        say(f"Run folder: {self.folder}" + (f", from {self.checkpoint_path}" if self.checkpoint_path else ""))
        trainer = self.trainer
        tracked = [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
        options = {"verbose": False} if self.command != "fit" else {}
        results = getattr(trainer, self.command)(
            self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint_path, weights_only=True, **options
        )
        if not trainer.is_global_zero:
            return {}
        if self.command != "fit":
            self._write_evaluation(results[0] if results else {})
        for logger in tracked:
            if self.evaluation and self.evaluation.outcomes:
                logger.experiment.log(self.evaluation.media())
            logger.experiment.finish()
        metrics = folders.read_metrics(self.folder)
        for name in ("initial", "final") if self.command == "fit" else ("",):
            figures = {key: value for key, value in metrics.get(name, metrics).items() if key != "step"}
            say(f"{name or self.command}: " + ", ".join(f"{key} {value:.4g}" for key, value in figures.items()))
        losses = metrics.get("final", {}).get("val/loss", 0), trainer.callback_metrics.get("train/loss", 0)
        if not all(map(math.isfinite, losses)):
            say("Training diverged: the loss is not finite. Lower --model.lr.")
        say(f"Run folder: {self.folder}")
        return metrics

    def _write_evaluation(self, metrics: dict[str, float]) -> None:
        if not metrics:
            raise ValueError("The data has no validation images.")
        if self.evaluation and self.evaluation.outcomes:
            split = "test" if self.command == "test" else "val"
            metrics = metrics | {f"{split}/{name}": value for name, value in self.evaluation.figures().items()}
            self.evaluation.write_report(self.folder)
        folders.write_config(self.folder, self.settings)
        folders.write_json(self.folder / folders.METRICS, metrics)

    def _continued_folder(self, record: dict[str, Any]) -> Path | None:
        """Return the folder of the run that this one goes on with in place, which must be the checkpoint's own."""
        path = self.checkpoint_path
        # From any checkpoint but the last, that would overwrite later training.
        if self.command != "fit" or not record or path is None or path.name != folders.LAST:
            return None
        return path.parent if folders.read_metrics(path.parent).get("id") == record["id"] else None

    def _loggers(self, given: Any, run_id: str) -> list[Logger]:
        loggers: list[Logger] = [CSVLogger(self.folder, name="logs")] if given in (None, True) else _as_list(given)
        if project := self.wandb_project:
            arm = (self.config.arm or self.config.init) if self.command == "fit" else self.command
            described = {"name": self.folder.name, "group": self.config.group, "config": self.settings | {"arm": arm}}
            loggers.append(tracking.create_logger(project, self.folder, run_id, job_type=self.command, **described))
        return loggers

    def _precision(self) -> str | None:
        if not isinstance(self.model, FineTuneModule):
            return None
        accelerator = self.config.trainer.accelerator
        return self.model.best_precision(torch.device("cpu") if accelerator == "cpu" else default_device())


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []
