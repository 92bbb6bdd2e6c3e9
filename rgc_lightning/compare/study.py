"""Run the arms of a study, or those that an interrupted one still lacks."""

import contextlib
import gc
import io
import json
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rgc_lightning.compare.arms import ARMS, BASELINE, TITLES, arm_name
from rgc_lightning.compare.dashboard import log_results
from rgc_lightning.compare.measures import MEASURES
from rgc_lightning.compare.report import terminal_table, write_report
from rgc_lightning.compare.results import ArmRuns, Curve, summarise
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.images.listing import STUDY_FILE
from rgc_lightning.output.console import say
from rgc_lightning.runs import FineTuneCLI
from rgc_lightning.runs.classes import arguments_of
from rgc_lightning.runs.command import DEFAULT_EPOCHS
from rgc_lightning.runs.folder import new_folder, read_metrics, score_of, write_json

_SECTIONS = ("model", "data", "trainer", "rgc")
_INCIDENTAL = {"root", "images", "cache_dir", "cache_gb", "enable_progress_bar", "default_root_dir", "logger"}
_SET_BY_EVERY_ARM = {"head_lr_multiplier"}
_DEFAULTS = {"trainer": {"enable_checkpointing": False}}


def compare(
    fit_args: Sequence[str],
    output: Path | None = None,
    seeds: Sequence[int] | None = None,
    lrs: Sequence[float] = (),
    arms: Sequence[str] = (),
    **classes: Any,
) -> Path:
    """Train each arm with each seed, print the table, and return the path of report.html.

    Args:
        fit_args: Options of `fit`, for all arms alike.
        output: The study's folder. Runs that it already holds are not repeated.
        seeds: By default three, from `--seed_everything` on.
        lrs: Each arm tries all of these on the first seed, and goes on with its best on the validation split.
        arms: Any of "paper" and "probe", beside "rand" and "rgc". They are for classifiers.
        **classes: `model_class` and `datamodule_class`, as for `FineTuneCLI`.
    """
    study = _Study(["--config", json.dumps(_DEFAULTS), *fit_args], output, arms, classes)
    seeds = list(dict.fromkeys(seeds or [study.settings["seed_everything"] + offset for offset in range(3)]))
    candidates: list[float | None] = list(lrs) or [None]
    results = []
    for arm in dict.fromkeys([BASELINE, "rgc", *arms]):
        tried = {lr: study.curve(arm, lr, seeds[0]) for lr in candidates}
        best = max(tried, key=lambda lr: tried[lr][-1][study.measure.score])
        results.append(ArmRuns(arm, best, {seed: study.curve(arm, best, seed) for seed in seeds}))

    summaries = summarise(results, study.measure)
    report = write_report(study.folder, results, summaries, study.measure, study.settings)
    if study.project:
        log_results(study.project, study.folder, study.id, study.group, summaries)
    say(f"\n{terminal_table(summaries, study.measure)}\n\nReport: {report}")
    return report


def _essentials(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that two runs must share to belong to one study."""
    return {
        section: {
            key: value
            for key, value in arguments_of(settings[section]).items()
            if key not in _INCIDENTAL | _SET_BY_EVERY_ARM
        }
        for section in _SECTIONS
    }


class _Study:
    def __init__(self, fit_args: list[str], folder: Path | None, arms: Sequence[str], classes: dict[str, Any]) -> None:
        self._fit_args, self._classes = fit_args, classes
        common = self._fit(fit_args, folder=folder or Path())
        if not isinstance(common.datamodule, SplitDataModule):
            raise ValueError(f"A study needs image files, which {type(common.datamodule).__name__} does not list.")
        self.settings, self.project = common.settings, common.wandb_project
        self.measure = MEASURES[score_of(common.model)]
        if unsuited := [arm for arm in arms if arm not in self.measure.arms]:
            raise ValueError(f"{type(common.model).__name__} has no arm {unsuited[0]!r}. Leave out --arms.")
        if common.checkpoint_path or common.trainer.world_size > 1 or not common.trainer.num_sanity_val_steps:
            raise ValueError("A study's runs start afresh, on one device, with a validation before the first step.")
        if not common.trainer.limit_val_batches or all(sample.split != "val" for sample in common.datamodule.samples):
            raise ValueError("A study needs validation images, and these settings leave none.")
        self.folder = folder or new_folder(Path(self.settings["trainer"]["default_root_dir"]), "compare")

        # One length for all arms. With a frozen backbone `fit` would choose no epochs, which only suits RGC.
        self._epochs = DEFAULT_EPOCHS if common.chose_length else self.settings["trainer"]["max_epochs"]
        self._is_warm = False

        identity = _essentials(self.settings) | {"files": common.datamodule.fingerprint()}
        record = self.folder / STUDY_FILE
        if not record.exists():
            write_json(record, {"id": uuid.uuid4().hex[:12], **identity})
        saved = json.loads(record.read_text())
        self.id, self.group = saved["id"], self.settings["group"] or saved["id"]
        saved |= _essentials(saved)
        if changed := [key for key, value in identity.items() if saved[key] != value]:
            raise ValueError(
                f"{self.folder} holds a study with other {' and '.join(changed)} settings, whose runs cannot be mixed "
                "with these. Choose another --output."
            )

    def curve(self, arm: str, lr: float | None, seed: int) -> Curve:
        """Return a run's validations, training it unless it has finished before."""
        name = arm_name(arm, lr)
        folder = self.folder / "runs" / f"{name}-seed{seed}"
        if "final" not in read_metrics(folder):
            run = {"seed_everything": seed, "arm": name, "group": self.group, "trainer": {"max_epochs": self._epochs}}
            configs = [ARMS[arm], run, *([] if lr is None else [{"model": {"lr": lr}}])]
            args = list(self._fit_args)
            args += [word for config in configs for word in ("--config", json.dumps(config, ensure_ascii=False))]
            say(f"\n{TITLES[arm]}, seed {seed}" + ("" if lr is None else f", learning rate {lr:g}"))
            self._warm_up(args)
            gc.collect()  # earlier runs hold their models and images in reference cycles, on the GPU too
            self._fit(args, folder=folder).run()
        return read_metrics(folder)["curve"]

    def _fit(self, args: list[str], folder: Path) -> FineTuneCLI:
        return FineTuneCLI("fit", args, folder=folder, **self._classes)

    def _warm_up(self, args: list[str]) -> None:
        """Take one untimed step, or the first arm's clock would pay for loading and compiling the kernels."""
        if not self._is_warm:
            quiet = ["--trainer.fast_dev_run", "true", "--trainer.enable_progress_bar", "false", "--wandb", "false"]
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                self._fit([*args, *quiet], folder=Path(folder)).run()
        self._is_warm = True
