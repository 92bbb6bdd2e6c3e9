"""What a run tells its user: the progress bar, the evaluation's files and the closing lines."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import WandbLogger

from rgc_lightning.images.summary import write_copies
from rgc_lightning.output.console import say
from rgc_lightning.runs import folder as folders
from rgc_lightning.runs.progress_bar import RunProgressBar
from rgc_lightning.runs.settings import nest

if TYPE_CHECKING:
    from rgc_lightning.runs.run import Run


def with_reporting(run: "Run", options: dict[str, Any]) -> dict[str, Any]:
    """Return the Trainer's `options` with the progress bar and the evaluation among its callbacks."""
    callbacks: list[Callback] = list(options["callbacks"])
    has_bar = any("ProgressBar" in type(callback).__name__ for callback in callbacks)
    if options["enable_progress_bar"] is not False and not has_bar:
        callbacks.append(RunProgressBar())
    callbacks += [run.evaluation] if run.evaluation else []
    return options | {"callbacks": callbacks, "enable_model_summary": bool(options["enable_model_summary"])}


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
    for name in ("final",) if run.is_solve else ("initial", "final") if run.command == "fit" else ("",):
        figures = {key: value for key, value in metrics.get(name, metrics).items() if key != "step"}
        say(f"{name or run.command}: " + ", ".join(f"{key} {value:.4g}" for key, value in figures.items()))
    losses = metrics.get("final", {}).get("val/loss", 0), run.trainer.callback_metrics.get("train/loss", 0)
    if not all(map(math.isfinite, losses)):
        say("Training diverged: the loss is not finite. Lower --model.lr.")
    say(f"Run folder: {run.folder}")
    return metrics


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
