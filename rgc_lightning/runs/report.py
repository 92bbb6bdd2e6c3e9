"""What a run tells its user: the evaluation's files, the page and the closing lines."""

import math
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers import WandbLogger

from rgc_lightning.console import say
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.finetune.solve_only import SUSPECTS
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.images.summary import write_copies
from rgc_lightning.runs import folder as folders
from rgc_lightning.runs.page import top_suspects, write_report_page
from rgc_lightning.runs.result import Result, result_of
from rgc_lightning.runs.settings import nest
from rgc_lightning.training.module import FineTuneModule

if TYPE_CHECKING:
    from rgc_lightning.runs.run import Run


def finish(run: "Run", results: Sequence[Mapping[str, float]] | None) -> dict[str, Any]:
    """Write what is left of the run's folder, print the closing lines, and return the contents of metrics.json."""
    if run.command != "fit":
        _write_evaluation(run, dict(results[0]) if results else {})
    for logger in run.trainer.loggers:
        if isinstance(logger, WandbLogger):
            if run.evaluation and run.evaluation.outcomes:
                logger.experiment.log(run.evaluation.media())
            logger.experiment.finish()
    metrics = folders.read_metrics(run.folder)
    result = result_of(run, metrics)
    say("\n" + "\n  ".join([f"{result.name}: {result.score}"] * bool(result.score) + [*result.lines]))
    losses = metrics.get("final", {}).get("val/loss", 0), run.trainer.callback_metrics.get("train/loss", 0)
    if not all(map(math.isfinite, losses)):
        say("Training diverged: the loss is not finite. Lower --model.lr.")
    if run.study is None:  # a study has one page for all of its runs
        _conclude(run, result, metrics.get("curve", []))
    return metrics


def _conclude(run: "Run", result: Result, points: list[dict[str, float]]) -> None:
    commands = _next_commands(run)
    write_report_page(run, result, points, commands)
    if suspects := top_suspects(run.folder, 3):
        say(f"Labels that are likeliest to be wrong (all are in {SUSPECTS}):")
    elif (run.folder / SUSPECTS).exists():
        say(f"{SUSPECTS} suggests no other label for any image.")
    for path, label, suggested, probability in suspects:
        say(f"  {probability:4.0%}  {path!r} is labelled {label!r}, and looks like {suggested!r}")
    say(f"Run folder: {run.folder}\nReport: {run.folder / folders.PAGE}")
    if commands:
        say("\n  ".join(["Next:", *commands]))


def _next_commands(run: "Run") -> list[str]:
    path = run.folder / folders.BEST if run.command == "fit" else Path(run.trainer.ckpt_path or "")
    if not path.is_file():
        return []
    checkpoint, data, commands = shlex.quote(path.as_posix()), run.datamodule, []
    has_files = isinstance(data, SplitDataModule)
    if run.command != "test" and (not has_files or any(each.split == "test" for each in data.listing.samples)):
        commands.append(f"test --ckpt_path {checkpoint}")
    if isinstance(run.model, FineTuneModule):
        commands.append(f"predict --ckpt_path {checkpoint} --data.root NEW_IMAGES")
    if run.is_solve and has_files:
        commands.append(f"fit --model.weights {checkpoint} --data.root {shlex.quote(data.root.as_posix())}")
    elif isinstance(run.model, ImageClassifier):
        commands.append(f"export --ckpt_path {checkpoint} --output model")
    # Only the script that defines a class can load its checkpoints.
    is_script = "__main__" in (type(run.model).__module__, type(data).__module__)
    return [f"{shlex.join(['python', sys.argv[0]]) if is_script else 'rgc-lightning'} {each}" for each in commands]


def _write_evaluation(run: "Run", metrics: dict[str, float]) -> None:
    if not metrics:
        raise ValueError("The data has no validation images.")
    if run.evaluation and run.evaluation.outcomes:
        split = "test" if run.command == "test" else "val"
        metrics = metrics | {f"{split}/{name}": value for name, value in run.evaluation.figures().items()}
        run.evaluation.write_report(run.folder)
        write_copies(run.folder, run.evaluation.copies)
    folders.write_config(run.folder, nest(run.settings))
    folders.write_json(run.folder / folders.METRICS, metrics)
