"""One `fit`, `validate` or `test`, from its settings to its folder."""

import copy
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import CSVLogger, Logger

from rgc_lightning.callback import RGCHeadInit
from rgc_lightning.console import say
from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.finetune.ranking import write_ranking
from rgc_lightning.finetune.solve_only import SolveOnly
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.runs import backbones, report, tracking
from rgc_lightning.runs import folder as folders
from rgc_lightning.runs.progress_bar import RunProgressBar
from rgc_lightning.runs.random_head import RandomHead
from rgc_lightning.runs.resume import Origin
from rgc_lightning.runs.schema import create_parser, settings_of
from rgc_lightning.runs.settings import DEFAULT_ROOT, flatten, nest, preset
from rgc_lightning.training.checkpoints import AtomicCheckpointIO
from rgc_lightning.training.curve import ValidationCurve
from rgc_lightning.training.module import FineTuneModule

DEFAULT_EPOCHS = 10


class Run:
    """Builds the model, the data and the Trainer that `settings` describe. `execute` then runs the command.

    Args:
        settings: Nested as in config.yaml, or by flag name, as in {"data.root": "photos"}. Those left out come from
            the "preset", then from the checkpoint at "ckpt_path", then from the defaults.
        command: "fit", "validate" or "test".
        folder: By default a new one under "trainer.default_root_dir", or that of the run that is resumed.
        study: What keeps runs apart in W&B. By default the data's root.
        **classes: `model_class` and `datamodule_class`, for a section that names no class.

    Attributes:
        settings: Every setting, by flag name.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        command: str = "fit",
        folder: Path | None = None,
        study: str | None = None,
        **classes: Any,
    ) -> None:
        given = flatten(settings)
        given = preset(given.get("preset")) | given
        for key in ("data.root", "data.images"):
            if given.get(key):
                given[key] = str(Path(given[key]).expanduser().absolute())
        self.command, self._folder, self._origin = command, folder, Origin(given, command, classes)
        self.study = study
        given = self._origin.apply(given) | {"ckpt_path": None}  # so that config.yaml starts the run afresh
        parser = create_parser(given, classes)
        self.settings = settings_of(parser, parser.parse_object(nest(given)))
        if command != "fit" and not self._origin.path:
            raise ValueError(f'`{command}` needs --ckpt_path: a checkpoint, a run\'s folder, or "best".')
        self._choose_length()
        self._origin.refuse_changes(self.settings)
        if (seed := self.settings["seed_everything"]) is not False:
            self.settings["seed_everything"] = seed_everything(None if seed is True else seed, workers=True)

        self._parser, self._built = parser, self._instantiate(parser)
        self.model, self.datamodule = self._built.model, self._built.data
        is_built_in = isinstance(self.model, FineTuneModule) and isinstance(self.datamodule, self.model.data_class)
        if isinstance(self.datamodule, SplitDataModule):
            if self._origin.data_state:
                self.datamodule.load_state_dict(self._origin.data_state)
            if is_built_in:
                if self._origin.changes_split(self.settings) and self.model.provenance:
                    self.model.provenance = self.model.provenance.without_split()
                self.model.read_task(self.datamodule)
            _ = self.datamodule.listing  # a mistake in the data should leave no run folder behind
        self.id = self._origin.run_id or uuid.uuid4().hex[:12]
        self.curve = ValidationCurve()
        self.evaluation = self.model.evaluation_class() if is_built_in else None

    @cached_property
    def folder(self) -> Path:
        resumed = self._origin.path.parent if self._origin.path and self._origin.run_id else None
        root = Path(self.settings["trainer.default_root_dir"] or DEFAULT_ROOT)
        return self._folder or resumed or folders.new_folder(root, "solve" if self.is_solve else self.command)

    @cached_property
    def trainer(self) -> Trainer:
        options = dict(vars(self._built.trainer))
        if options["precision"] is None and isinstance(self.model, FineTuneModule):
            options["precision"] = self.model.best_precision(devices_of(options["accelerator"], options["devices"])[0])
        # A classifier's batches have one shape, so cuDNN only has to search once for its fastest kernels.
        is_free = options["benchmark"] is None and not options["deterministic"]
        if is_free and self.command == "fit" and isinstance(self.model, ImageClassifier):
            options["benchmark"] = True
        options["callbacks"] = self._callbacks(options)
        options["logger"] = self._loggers(options["logger"]) or False
        options["plugins"] = options["plugins"] or AtomicCheckpointIO()
        options["enable_model_summary"] = bool(options["enable_model_summary"])
        options.update(enable_checkpointing=self.command == "fit", default_root_dir=self.folder)
        return Trainer(**options)

    def execute(self) -> dict[str, Any]:
        """Run the command and return the contents of its metrics.json."""
        if self.settings["backbones"] and not self._origin.path:
            self._choose_backbone()
        trainer, checkpoint = self.trainer, self._origin.path
        say(f"Run folder: {self.folder}" + (f", from {checkpoint}" if checkpoint else ""))
        options = {"verbose": False} if self.command != "fit" else {}
        results = getattr(trainer, self.command)(
            self.model, datamodule=self.datamodule, ckpt_path=checkpoint, weights_only=True, **options
        )
        return report.finish(self, results) if trainer.is_global_zero else {}

    @property
    def is_solve(self) -> bool:
        return self.settings["preset"] == "solve"

    def _instantiate(self, parser: ArgumentParser, **model_arguments: Any) -> Namespace:
        config = parser.parse_object(nest(copy.deepcopy(self.settings)))  # it changes lists in place
        for name, value in (self._origin.model_arguments | model_arguments).items():
            if name != "compile":
                config.get("model.init_args", config.model)[name] = value
        return parser.instantiate(config)

    def _choose_backbone(self) -> None:
        settings = self.settings
        if not (self.is_solve and self._is_image_classifier):
            raise ValueError("--backbones is for `solve`. To train the best, use `fit --model.weights RUN.ckpt`.")

        def create(backbone: str) -> ImageClassifier:
            if settings["seed_everything"] is not False:  # so that an untrained winner is the one that was ranked
                seed_everything(settings["seed_everything"], workers=True, verbose=False)
            return self._instantiate(self._parser, backbone=backbone).model

        devices = devices_of(settings["trainer.accelerator"], settings["trainer.devices"])
        candidates = backbones.rank(settings, create, self.datamodule, devices)
        write_ranking(self.folder, candidates, self.datamodule.task)
        settings["model.backbone"] = best = candidates[0].backbone
        self.model = backbones.with_common_crop(create(best))
        self.model.read_task(self.datamodule)

    @property
    def _is_image_classifier(self) -> bool:
        return isinstance(self.model, ImageClassifier) and isinstance(self.datamodule, ImageDataModule)

    def _choose_length(self) -> None:
        settings = self.settings
        is_frozen = settings.get("model.freeze_backbone") and settings["init"] == "rgc"
        if settings["trainer.max_epochs"] is None and settings["trainer.max_steps"] == -1:
            settings["trainer.max_epochs"] = 0 if is_frozen else DEFAULT_EPOCHS
        if self.is_solve and (settings["trainer.max_epochs"] or settings["trainer.max_steps"] > 0):
            raise ValueError("`solve` takes no training steps. To go on from it, use `fit --model.weights RUN.ckpt`.")
        if self.is_solve and settings["init"] != "rgc":
            raise ValueError(f"`solve` is the closed form, so --init {settings['init']} cannot apply to it.")
        # The feature pass is all the training there is. A multi-depth head keeps its rows, and bounds them itself.
        is_closed_form = (is_frozen or self.is_solve) and settings["trainer.max_epochs"] == 0
        if is_closed_form and settings["rgc.max_samples"] == "auto" and not settings.get("model.multi_depth"):
            settings["rgc.max_samples"] = None

    def _callbacks(self, options: dict[str, Any]) -> list[Callback]:
        callbacks: list[Callback] = _as_list(options["callbacks"])
        if self.command == "fit":
            solves = self.settings["init"] == "rgc" and not any(isinstance(each, RGCHeadInit) for each in callbacks)
            saves = options["enable_checkpointing"] is not False and not options["fast_dev_run"]
            writer = folders.RunFolder(self.folder, self.curve, {"id": self.id, "settings": nest(self.settings)}, saves)
            start = [self._built.rgc] if solves else [RandomHead()] if self.settings["init"] == "rand" else []
            if solves and self.is_solve and not getattr(self.model, "absent_classes", ()):  # nothing could be lost
                self._built.rgc.options = replace(self._built.rgc.options, overwrite=True)
            if solves and self.is_solve and self._is_image_classifier:
                start.insert(0, SolveOnly(self.folder, self._built.rgc.options))
            callbacks = [self.curve, *start, *callbacks, writer]
        else:
            callbacks = [callback for callback in callbacks if not isinstance(callback, Checkpoint)]
        has_bar = any("ProgressBar" in type(callback).__name__ for callback in callbacks)
        if options["enable_progress_bar"] is not False and not has_bar:
            callbacks.append(RunProgressBar())
        return callbacks + _as_list(self.evaluation)

    def _loggers(self, given: Any) -> list[Logger]:
        loggers: list[Logger] = [CSVLogger(self.folder, name="logs")] if given in (None, True) else _as_list(given)
        if project := tracking.project_of(self.settings):
            arm = (self.settings["arm"] or self.settings["init"]) if self.command == "fit" else self.command
            labels = {"name": self.folder.name, "group": self.settings["group"], "job_type": self.command}
            config = nest(self.settings) | {"study": self.study or self.settings.get("data.root"), "arm": arm}
            loggers.append(tracking.create_logger(project, self.folder, self.id, config=config, **labels))
        return loggers


def devices_of(accelerator: Any, devices: Any) -> list[torch.device]:
    """Return the devices that a Trainer with these arguments uses. Building a Trainer does not start CUDA."""
    strategy = Trainer(accelerator=accelerator, devices=devices, logger=False).strategy
    return getattr(strategy, "parallel_devices", None) or [strategy.root_device]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []
