"""A run's score in words, for its page and for the terminal alike."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rgc_lightning.runs.folder import BEST, LAST, METRICS, RunFolder, score_of
from rgc_lightning.training.checkpoints import read_checkpoint
from rgc_lightning.training.curve import ValidationCurve
from rgc_lightning.training.evaluation import Evaluation

if TYPE_CHECKING:
    from rgc_lightning.runs.run import Run

_SHARES = {"acc": "accuracy", "map": "mAP", "map_50": "mAP@0.5"}
_NAMES = _SHARES | {"r2": "R²"}


class Result(NamedTuple):
    """What is known of the one model that a run reports on."""

    name: str = ""  # such as "Validation accuracy"
    score: str = ""
    lines: tuple[str, ...] = ()  # its interval, the other figures, and which model they are of
    step: int | None = None
    evaluation: Evaluation | None = None  # with that model's outcomes


def title_of(key: str) -> str:
    split, _, metric = key.partition("/")
    return f"{'Test' if split == 'test' else 'Validation'} {_NAMES.get(metric, metric)}"


def is_share(key: str) -> bool:
    return key.partition("/")[2] in _SHARES


def result_of(run: "Run", metrics: dict[str, Any]) -> Result:
    """Return the result of a finished `run` whose metrics.json holds `metrics`."""
    key, evaluation = score_of(run.model), run.evaluation
    if run.command != "fit":
        key = key.replace("val/", "test/") if run.command == "test" else key
        return _result(key, metrics, evaluation, [f"This is the model in {run.trainer.ckpt_path}."])
    if not (points := metrics.get("curve")):
        return Result(lines=("There is no validation score, because no image was validated on.",))
    writer = next(each for each in run.trainer.callbacks if isinstance(each, RunFolder))  # type: ignore[attr-defined]
    first, last = points[0], points[-1]
    if writer.best:
        point, evaluation = writer.best
        when = f"from step {point['step']:,} of {last['step']:,}" if last["step"] else "with no training step"
        which = [f"This is {BEST}, {when}."]
        if len(points) > 1 and key in point:
            which[0] += " It was chosen by this score, which flatters it a little."
    else:  # each image's outcome is not saved, so it is known only of the models that this process validated
        point = last
        which = [f"This is {LAST if (run.folder / LAST).exists() else 'the model'}, after step {last['step']:,}."]
        if key in (best := _validation_in(run.folder / BEST)) and best["step"] != last["step"]:
            which.append(f"{BEST} is from step {best['step']:,}, and scored {_format(key, best[key])}.")
    ends = {"Before training": first if first["step"] == 0 else point, "After the last step": last}
    others = [(when, each) for when, each in ends.items() if each["step"] != point["step"] and key in each]
    which += [" ".join(f"{when}: {_format(key, each[key])}." for when, each in others)] if others else []
    return _result(key, point, evaluation, which)._replace(step=point["step"])


def _result(key: str, metrics: dict[str, float], evaluation: Evaluation | None, which: list[str]) -> Result:
    evaluation = evaluation if evaluation and evaluation.outcomes else None
    prefix = key.partition("/")[0] + "/"
    figures = [f"{name} {value:.4g}" for name, value in metrics.items() if name.startswith(prefix)]
    lines = [f"In {METRICS}: {', '.join(figures)}."] if figures else []
    if key not in metrics:
        return Result(lines=(*lines, *which))
    if evaluation:
        interval = evaluation.interval() if math.isfinite(metrics[key]) else None
        extent = "95% interval {} to {}, on".format(*(_format(key, end) for end in interval)) if interval else "On"
        count, groups = len(evaluation.outcomes), len(set(evaluation.groups))
        grouped = f" in {groups:,} groups" if groups < count else ""
        lines = [f"{extent} {count:,} images{grouped}.", *lines, *_caveats(evaluation, prefix)]
    return Result(title_of(key), _format(key, metrics[key]), (*lines, *which), evaluation=evaluation)


def _caveats(evaluation: Evaluation, prefix: str) -> list[str]:
    copies, unreadable = len(evaluation.copies), len(evaluation.unreadable)
    stands_in = prefix == "test/" and evaluation.split == "val"
    caveats = {
        "The data has no test split, so these are the validation images.": stands_in,
        f"The model was trained on {copies:,} of them, or on copies, which flatters the score.": copies,
        f"Left out, as unreadable: {unreadable:,} more.": unreadable,
    }
    return [text for text, applies in caveats.items() if applies]


def _validation_in(checkpoint: Path) -> dict[str, Any]:
    callbacks = read_checkpoint(checkpoint).get("callbacks", {}) if checkpoint.exists() else {}
    return (callbacks.get(ValidationCurve.__qualname__, {}).get("points") or [{}])[-1]


def _format(key: str, value: float) -> str:
    return f"{value:.1%}" if is_share(key) else f"{value:.3f}"
