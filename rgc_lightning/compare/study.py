"""Run the arms of a study, or the runs that an interrupted one still lacks."""

import contextlib
import csv
import gc
import io
import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rgc_lightning.callback import RGCHeadInit
from rgc_lightning.compare.arms import ARMS, LR, MULTI_DEPTH, MULTIPLIER, Trial, list_trials
from rgc_lightning.compare.dashboard import log_results
from rgc_lightning.compare.measures import MEASURES
from rgc_lightning.compare.record import Record
from rgc_lightning.compare.report import Report
from rgc_lightning.compare.results import ArmRuns, Curve
from rgc_lightning.console import say
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.runs.folder import new_folder, read_metrics, score_of, write_text
from rgc_lightning.runs.run import Run
from rgc_lightning.runs.settings import Settings
from rgc_lightning.runs.tracking import project_of

DEFAULT_SEEDS = 5  # with fewer, Student's t is so wide that a lead of 5 points on 1,000 images is often missed
_LEGACY_SEEDS = 3
_IMAGE_SCORES = "image_scores.json"


def compare(
    settings: Settings,
    output: Path | None = None,
    seeds: Sequence[int] = (),
    lrs: Sequence[float] = (),
    arms: Sequence[str] = (),
    **classes: Any,
) -> Path:
    """Tune each arm on the first seed, train it with every seed, print the verdict, and return report.html's path.

    Args:
        settings: Those of `fit`, for all arms alike. A learning rate or a head multiplier among them is not tuned.
        output: The study's folder. A study that is there is continued, with the arms that it began with.
        seeds: By default those of the study so far, or five from "seed_everything" on.
        lrs: Learning rates for each arm to try, in place of its own three settings.
        arms: More arms than RAND, RGC and, for a classifier, the multi-depth head.
        **classes: `model_class` and `datamodule_class`, as for `Run`.
    """
    study = _Study(settings, output, arms, classes)
    record, first = study.record, study.settings["seed_everything"]
    record.seeds, record.lrs = list(dict.fromkeys(seeds)) or record.seeds, list(lrs) or record.lrs
    record.write(study.folder)
    seeds = record.seeds or range(first, first + (_LEGACY_SEEDS if record.is_legacy else DEFAULT_SEEDS))

    results = [study.tune(arm, seeds[0]) for arm in record.arms]
    for seed in seeds:  # the arms take turns, so that a machine that slows down does not count against one of them
        for runs in results:
            runs.curves[seed], scores = study.train(runs.arm, runs.trial, seed)
            runs.image_scores.append(scores)
    record.chosen = [runs.trial.name for runs in results]
    record.write(study.folder)

    report = Report(results, study.measure, study.count_images(results[0].trial, seeds[0]))
    page = report.write(study.folder, study.settings)
    if project := project_of(settings):
        log_results(project, study.folder, record.id, study.group, report)
        say(f"For its W&B workspace, run: rgc-lightning dashboard --wandb {project} --study {study.folder}")
    say(f"\n{report}\n\nReport: {page}")
    return page


class _Study:
    def __init__(self, given: Settings, folder: Path | None, arms: Sequence[str], classes: dict[str, Any]) -> None:
        record = Record.read(folder) if folder else None
        self._given = {"trainer.enable_checkpointing": False, **(record.defaults if record else {}), **given}
        self._classes, self._is_warm = classes, False
        # `fit` gives RGC no epochs on a frozen backbone. All arms get the length that a random head needs.
        common = Run(self._given | {"init": "rand", "wandb": None}, folder=Path(), **classes)
        self._given["trainer.max_epochs"] = common.settings["trainer.max_epochs"]
        _check_comparable(common, given)
        self.settings, self.measure = common.settings, MEASURES[score_of(common.model)]
        if unsuited := [arm for arm in arms if arm not in self.measure.arms + self.measure.optional_arms]:
            raise ValueError(f"{type(common.model).__name__} has no arm {unsuited[0]!r}. Leave out --arms.")
        if record and folder:
            record.check(common, folder)
        else:
            record = Record.begin(common, self._warm_up() if given.get(LR) is None else None)
            record.add_arms(arm for arm in self.measure.arms if arm != "multi_depth" or self._can_add_depths(given))
        record.add_arms(arms)
        self.record, self.group = record, self.settings["group"] or record.id
        self.folder = folder or new_folder(Path(self.settings["trainer.default_root_dir"]), "compare")

    def tune(self, name: str, seed: int) -> ArmRuns:
        """Train each trial of an arm with one seed, and return the arm with its best trial and no curves yet."""
        arm, measure = self.record.arms[name], self.measure
        trials = list_trials(name, arm, self.record.default_lr, self.record.lrs)
        tried = {trial: self.train(name, trial, seed)[0][-1][measure.score] for trial in trials}
        best = max(trials, key=lambda trial: (not math.isnan(tried[trial]), measure.sign * tried[trial]))
        return ArmRuns(name, arm.title, best, tried, {}, [])

    def train(self, name: str, trial: Trial, seed: int) -> tuple[Curve, list[float]]:
        """Return a run's validations and image scores, training it unless it has finished before."""
        arm, folder = self.record.arms[name], self._folder_of(trial, seed)
        scores = folder / _IMAGE_SCORES
        if "final" not in read_metrics(folder) or not (scores.exists() or self.record.is_legacy):
            settings = self._given | arm.settings | {"seed_everything": seed, "arm": trial.name, "group": self.group}
            settings |= {MULTIPLIER: trial.multiplier} | ({} if trial.lr is None else {LR: trial.lr})
            if not self._is_warm:
                self._warm_up()
            say(f"\n{arm.title}, seed {seed}")
            gc.collect()  # earlier runs hold their models and images in reference cycles, on the GPU too
            run = Run(settings, folder=folder, study=self.record.id, **self._classes)
            run.execute()
            write_text(scores, json.dumps(self.measure.image_scores(run.evaluation.outcomes) if run.evaluation else []))
        return read_metrics(folder)["curve"], json.loads(scores.read_text()) if scores.exists() else []

    def count_images(self, trial: Trial, seed: int) -> int:
        with (self._folder_of(trial, seed) / "split.csv").open(newline="", encoding="utf-8", errors="replace") as file:
            return sum(row["split"] == "val" for row in csv.DictReader(file))

    def _folder_of(self, trial: Trial, seed: int) -> Path:
        return self.folder / "runs" / f"{trial.name}-seed{seed}"

    def _can_add_depths(self, given: Settings) -> bool:
        """Return whether the user has left the kind of head open, and a multi-depth head works with their settings."""
        if MULTI_DEPTH in given or MULTI_DEPTH not in self.settings or given.get("model.gated_hidden"):
            return False
        try:
            self._warm_up("multi_depth")
        except (TypeError, ValueError) as error:
            say(f"The study leaves out the multi-depth arm: {error}")
            return False
        return True

    def _warm_up(self, arm: str = "rgc") -> float:
        """Take one untimed step, so that no arm pays for loading the kernels. Return the learning rate that it had."""
        quiet = {"trainer.fast_dev_run": True, "trainer.enable_progress_bar": False, "wandb": None}
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            run = Run(self._given | ARMS[arm].settings | quiet, folder=Path(folder), **self._classes)
            run.execute()
        self._is_warm = True
        return run.model.hparams["lr"]


def _check_comparable(run: Run, given: Settings) -> None:
    data, trainer = run.datamodule, run.trainer
    if not isinstance(data, SplitDataModule):
        raise ValueError(f"A study needs image files, which {type(data).__name__} does not list.")
    if given.get("ckpt_path") or trainer.world_size > 1 or not trainer.num_sanity_val_steps:
        raise ValueError("A study's runs start afresh, on one device, with a validation before the first step.")
    if any(isinstance(callback, RGCHeadInit) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        raise ValueError("RGCHeadInit in --trainer.callbacks would solve RAND's head too. Use the --rgc.* flags.")
    if not trainer.limit_val_batches or not (data.val_fraction or any(s.split == "val" for s in data.listing.samples)):
        raise ValueError("A study needs validation images, and these settings leave none.")
