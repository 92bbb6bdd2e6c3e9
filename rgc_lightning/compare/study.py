"""Run the arms of a study, or those that an interrupted one still lacks."""

import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rgc_lightning.compare.arms import ARMS, BASELINE, TITLES
from rgc_lightning.compare.dashboard import log_results
from rgc_lightning.compare.report import terminal_table, write_report
from rgc_lightning.compare.results import ArmRuns, Curve, summarise
from rgc_lightning.finetune.console import say
from rgc_lightning.finetune.runs import FineTuneCLI
from rgc_lightning.finetune.runs.folder import METRICS, new_folder, write_json

_STUDY = "study.json"
_DEFAULTS = {"trainer": {"enable_checkpointing": False}}


def compare(
    fit_args: Sequence[str],
    output: Path | None = None,
    seeds: Sequence[int] | None = None,
    lrs: Sequence[float] = (),
    arms: Sequence[str] = (),
) -> Path:
    """Train each arm with each seed, print the table, and return the path of report.html.

    Args:
        fit_args: Options of `fit`, for all arms alike.
        output: The study's folder. Runs that it already holds are not repeated.
        seeds: By default 0, 1 and 2.
        lrs: Each arm tries all of these on the first seed, and goes on with its best on the validation split.
        arms: Any of "paper" and "probe", beside "rand" and "rgc".
    """
    seeds = list(dict.fromkeys(seeds or (0, 1, 2)))
    study = _Study(["--config", json.dumps(_DEFAULTS), *fit_args], output)
    candidates: list[float | None] = list(lrs) or [None]
    results = []
    for arm in dict.fromkeys([BASELINE, "rgc", *arms]):
        tried = {lr: study.curve(arm, lr, seeds[0]) for lr in candidates}
        best = max(tried, key=lambda lr: tried[lr][-1]["val/acc"])
        results.append(ArmRuns(arm, best, {seed: study.curve(arm, best, seed) for seed in seeds}))

    summaries = summarise(results)
    report = write_report(study.folder, results, summaries, study.settings)
    if study.project:
        log_results(study.project, study.folder, study.id, summaries)
    say(f"\n{terminal_table(summaries)}\n\nReport: {report}")
    return report


class _Study:
    def __init__(self, fit_args: list[str], folder: Path | None) -> None:
        self._fit_args = fit_args
        common = FineTuneCLI("fit", fit_args, folder=folder or Path())
        self.settings, self.project = common.settings, common.wandb_project
        if common.checkpoint_path or common.trainer.world_size > 1 or not common.trainer.num_sanity_val_steps:
            raise ValueError("A study's runs start afresh, on one device, with a validation before the first step.")
        if not any(sample.split == "val" for sample in common.datamodule.samples):
            raise ValueError("A study needs validation images, and the data gives none.")
        self.folder = folder or new_folder(Path(self.settings["trainer"]["default_root_dir"]), "compare")

        identity = {key: self.settings[key] for key in ("model", "data", "trainer", "rgc")}
        identity["files"] = common.datamodule.fingerprint()
        record = self.folder / _STUDY
        if not record.exists():
            write_json(record, {"id": uuid.uuid4().hex[:12], **identity})
        saved = json.loads(record.read_text())
        self.id = saved["id"]
        if changed := [key for key, value in identity.items() if saved[key] != value]:
            raise ValueError(
                f"{self.folder} holds a study with other {' and '.join(changed)} settings, whose runs cannot be mixed "
                "with these. Choose another --output."
            )

    def curve(self, arm: str, lr: float | None, seed: int) -> Curve:
        """Return a run's validations, training it unless it has finished before."""
        name = arm if lr is None else f"{arm}-lr{lr:g}"
        folder = self.folder / "runs" / f"{name}-seed{seed}"
        metrics: dict[str, Any] = json.loads((folder / METRICS).read_text()) if (folder / METRICS).exists() else {}
        if "final" not in metrics:
            say(f"\n{TITLES[arm]}, seed {seed}" + ("" if lr is None else f", learning rate {lr:g}"))
            # One length for all arms: `fit` would otherwise choose it for each.
            length = {"max_epochs": self.settings["trainer"]["max_epochs"]}
            run = {"seed_everything": seed, "arm": name, "group": self.settings["group"] or self.id, "trainer": length}
            configs = [ARMS[arm], run, *([] if lr is None else [{"model": {"lr": lr}}])]
            args = [*self._fit_args, *(word for config in configs for word in ("--config", json.dumps(config)))]
            metrics = FineTuneCLI("fit", args, folder=folder).run()
        return metrics["curve"]
