"""The folder of a run, and the callback that fills it."""

import copy
import itertools
import json
import math
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, override

import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_only

from rgc_lightning.devices import is_host
from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.output.atomic import replacing
from rgc_lightning.runs.settings import DEFAULT_ROOT
from rgc_lightning.training.curve import ValidationCurve
from rgc_lightning.training.evaluation import Evaluation
from rgc_lightning.training.module import FineTuneModule

BEST, LAST, CONFIG, METRICS, PAGE = "best.ckpt", "last.ckpt", "config.yaml", "metrics.json", "report.html"


def new_folder(root: Path, command: str) -> Path:
    """Make and return a folder under `root` that no other run has. Only rank 0 writes, so only it makes one."""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{command}"
    rank_zero_only(root.mkdir)(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        folder = root / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            rank_zero_only(folder.mkdir)()
            break
    return folder


def find_checkpoint(name: str, root: str | None, default: str) -> Path:
    """Return the file meant by a path, by a run's folder, or by "last" or "best" of the latest run under `root`."""
    if name not in ("last", "best"):
        path = Path(name).expanduser()
        return path / default if path.is_dir() else path
    root = root or DEFAULT_ROOT
    found = list(Path(root).glob(f"*/{name}.ckpt"))
    if not found:
        raise FileNotFoundError(f"No run under {root} has a {name}.ckpt. Give the checkpoint's path.")
    # The best of a run that crashed may be its untrained start.
    return max(found, key=lambda path: (name == "best" and "final" in read_metrics(path.parent), path.stat().st_mtime))


def score_of(module: LightningModule) -> str:
    """Return the metric that ranks `module`'s checkpoints. A module of the user's own is taken for a classifier."""
    return (module if isinstance(module, FineTuneModule) else ImageClassifier).score


def read_metrics(folder: Path) -> dict[str, Any]:
    return json.loads((folder / METRICS).read_text()) if (folder / METRICS).exists() else {}


def write_config(folder: Path, settings: dict[str, Any]) -> None:
    # In ASCII, with escapes, because jsonargparse reads a config in the system's encoding.
    write_text(folder / CONFIG, yaml.safe_dump(settings, sort_keys=False))


@rank_zero_only
def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


class RunFolder(Checkpoint):
    """Writes a fit's config, split, metrics and checkpoints. The best checkpoint can be the one before training.

    Args:
        path: The folder.
        curve: The run's validations.
        record: The run's "id" and "settings", which a resume needs; they are stored in each checkpoint.
        checkpoints: Whether to save any.

    Attributes:
        best: The validation of best.ckpt, as a point of the curve and image by image, if this process saved it.
    """

    def __init__(self, path: Path, curve: ValidationCurve, record: dict[str, Any], checkpoints: bool) -> None:
        self.path = path
        self._curve, self._record, self._checkpoints = curve, record, checkpoints
        self.best: tuple[dict[str, Any], Evaluation | None] | None = None
        self._best = -math.inf
        self._improved = False
        self._saved_at: int | None = None
        self._device = torch.device("cpu")

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._device = trainer.strategy.root_device

    @override
    def state_dict(self) -> dict[str, Any]:
        state = {**self._record, "best": self._best, "random_state": torch.get_rng_state()}
        if not is_host(device := self._device):  # by the kind of device, because a resume may use another
            state[f"{device.type}_random_state"] = torch.get_device_module(device).get_rng_state(device)
        return state

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]
        torch.set_rng_state(state_dict["random_state"].cpu())
        if (state := state_dict.get(f"{self._device.type}_random_state")) is not None:
            torch.get_device_module(self._device).set_rng_state(state.cpu(), self._device)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast((self.path / BEST).exists()):  # as when resuming into a new folder
            self._best = -math.inf
        write_config(self.path, self._record["settings"])
        self._write_metrics(finished=False)
        data = trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, SplitDataModule) and trainer.is_global_zero:
            data.write_split(self.path)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:  # a finished run that is trained further outdates its page
            (self.path / PAGE).unlink(missing_ok=True)
        score = trainer.strategy.broadcast(self._curve.points[-1].get(score_of(pl_module), -math.inf))
        self._improved = score >= self._best
        self._best = max(self._best, score)
        if self._improved and self._checkpoints:
            found = (each for each in trainer.callbacks if isinstance(each, Evaluation))  # type: ignore[attr-defined]
            self.best = self._curve.points[-1], copy.copy(next(found, None))
        self._write_metrics(finished=False)
        if trainer.sanity_checking:
            self._save(trainer)
        elif self._improved and self._checkpoints and not trainer.is_last_batch:
            # Not as last.ckpt too: Lightning would resume a mid-epoch checkpoint from the epoch's first batch.
            trainer.save_checkpoint(self.path / BEST, weights_only=False)
            self._improved = False

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast((self.path / LAST).exists()):  # no step and no validation
            self._save(trainer)
        self._write_metrics(finished=True)

    def _save(self, trainer: Trainer) -> None:
        if not self._checkpoints or self._saved_at == trainer.global_step:
            return
        self._saved_at = trainer.global_step
        trainer.save_checkpoint(self.path / LAST, weights_only=False)
        if (self._improved or not self._curve.points) and trainer.is_global_zero:
            with replacing(self.path / BEST) as partial:
                shutil.copyfile(self.path / LAST, partial)
        self._improved = False

    def _write_metrics(self, finished: bool) -> None:
        points = self._curve.points
        initial = points[0] if points and points[0]["step"] == 0 else {}
        final = {"final": points[-1] if points else {}} if finished else {}
        write_json(self.path / METRICS, {"initial": initial, **final, "curve": points, "id": self._record["id"]})
