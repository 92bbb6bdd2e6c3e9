"""Run the arms of a study, or those that an interrupted one still lacks."""

import contextlib
import gc
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rgc_lightning.compare.arms import ARMS, BASELINE, TITLES, arm_name
from rgc_lightning.compare.dashboard import log_results
from rgc_lightning.compare.measures import MEASURES
from rgc_lightning.compare.record import check_record, new_record, read_record, write_record
from rgc_lightning.compare.report import terminal_table, write_report
from rgc_lightning.compare.results import ArmRuns, Curve, summarise
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.output.console import say
from rgc_lightning.runs.folder import new_folder, read_metrics, score_of
from rgc_lightning.runs.run import Run
from rgc_lightning.runs.settings import Settings
from rgc_lightning.runs.tracking import project_of


def compare(
    settings: Settings,
    output: Path | None = None,
    seeds: Sequence[int] | None = None,
    lrs: Sequence[float] = (),
    arms: Sequence[str] = (),
    **classes: Any,
) -> Path:
    """Train each arm with each seed, print the table, and return the path of report.html.

    Args:
        settings: Those of `fit`, for all arms alike.
        output: The study's folder. Runs that it already holds are not repeated.
        seeds: By default three, from `--seed_everything` on.
        lrs: Each arm tries all of these on the first seed, and goes on with its best on the validation split.
        arms: Any of "paper" and "probe", beside "rand" and "rgc". They are for classifiers.
        **classes: `model_class` and `datamodule_class`, as for `Run`.
    """
    study = _Study(settings, output, arms, classes)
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


class _Study:
    def __init__(self, given: Settings, folder: Path | None, arms: Sequence[str], classes: dict[str, Any]) -> None:
        record = read_record(folder) if folder else None
        # `fit` gives RGC no epochs on a frozen backbone, but every arm needs the same length.
        self._given = {"trainer.enable_checkpointing": False, **(record.defaults if record else {}), **given}
        self._classes, self._is_warm = classes, False
        common = Run(self._given | {"init": "rand", "wandb": None}, folder=Path(), **classes)
        self._given["trainer.max_epochs"] = common.settings["trainer.max_epochs"]
        self.settings, self.project = common.settings, project_of(given)
        self.measure = MEASURES[score_of(common.model)]
        if unsuited := [arm for arm in arms if arm not in self.measure.arms]:
            raise ValueError(f"{type(common.model).__name__} has no arm {unsuited[0]!r}. Leave out --arms.")
        _check_comparable(common, given)
        self.folder = folder or new_folder(Path(self.settings["trainer.default_root_dir"]), "compare")
        if record:
            check_record(record, common, self.folder)
        else:
            write_record(self.folder, record := new_record(common))
        self.id, self.group = record.id, self.settings["group"] or record.id

    def curve(self, arm: str, lr: float | None, seed: int) -> Curve:
        """Return a run's validations, training it unless it has finished before."""
        name = arm_name(arm, lr)
        folder = self.folder / "runs" / f"{name}-seed{seed}"
        if "final" not in read_metrics(folder):
            settings = self._given | ARMS[arm] | {"seed_everything": seed, "arm": name, "group": self.group}
            settings |= {} if lr is None else {"model.lr": lr}
            say(f"\n{TITLES[arm]}, seed {seed}" + ("" if lr is None else f", learning rate {lr:g}"))
            self._warm_up(settings)
            gc.collect()  # earlier runs hold their models and images in reference cycles, on the GPU too
            Run(settings, folder=folder, **self._classes).execute()
        return read_metrics(folder)["curve"]

    def _warm_up(self, settings: Settings) -> None:
        """Take one untimed step, or the first arm's clock would pay for loading and compiling the kernels."""
        if not self._is_warm:
            quiet = {"trainer.fast_dev_run": True, "trainer.enable_progress_bar": False, "wandb": None}
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                Run(settings | quiet, folder=Path(folder), **self._classes).execute()
        self._is_warm = True


def _check_comparable(run: Run, given: Settings) -> None:
    data, trainer = run.datamodule, run.trainer
    if not isinstance(data, SplitDataModule):
        raise ValueError(f"A study needs image files, which {type(data).__name__} does not list.")
    if given.get("ckpt_path") or trainer.world_size > 1 or not trainer.num_sanity_val_steps:
        raise ValueError("A study's runs start afresh, on one device, with a validation before the first step.")
    if not trainer.limit_val_batches or not (data.val_fraction or any(s.split == "val" for s in data.listing.samples)):
        raise ValueError("A study needs validation images, and these settings leave none.")
