"""The one way through: find the heads, choose their tasks, stream, solve, write and verify."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import nn

from rgc_lightning.capture.layers import change_with_copies, check_model
from rgc_lightning.capture.state import Change, device_of, isolated_randomness, preserved, training_norms
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import LinearHead
from rgc_lightning.heads.feature_pass import FeaturePass, run_pass
from rgc_lightning.heads.find import SEVERAL_TASKS
from rgc_lightning.heads.job import Job
from rgc_lightning.heads.recheck import watch
from rgc_lightning.heads.verify import verify
from rgc_lightning.tasks.learned import are_independent, learned_outputs
from rgc_lightning.tasks.reference import reference_heads
from rgc_lightning.tasks.task import Conditions, Options, Solution

_OVERWRITE = "Pass overwrite=True to replace it."
_SCORE_TITLES = {"map": "mAP", "miou": "mIoU", "r2": "R²"}


@dataclass(frozen=True, kw_only=True)
class HeadReport:
    """The outcome of `init_head` or `RGCHeadInit`. With several heads, the figures are the first solved one's.

    Attributes:
        status: "solved"; "kept" if every head was left as it was, being trained or frozen; "skipped" on a resume, a
            second `fit`, or with on_unsupported="skip".
        heads: Dotted names of the head layers.
        task: Such as "classification" or "regression".
        rows: Feature vectors that were counted, over all ranks.
        images: For a detector, the images that the rows came from.
        classes: Classes that the head tells apart, a softmax detector's background among them; or its outputs.
        absent_classes: Those with no row in the pass.
        ridge: The epsilon added to the covariance's diagonal.
        scale: The factor on the closed form's outputs.
        scores: On held-out training rows: "accuracy", "map", "miou" or "r2", as the task has it. Further heads' follow
            as "NAME/accuracy" and so on. A detector's accuracy is how often the best object class is the right one.
        seconds: Wall-clock time, the feature pass included.
        notes: Anything else that the user should know.
    """

    status: Literal["solved", "kept", "skipped"]
    heads: tuple[str, ...] = ()
    task: str | None = None
    rows: int = 0
    images: int | None = None
    classes: int = 0
    absent_classes: tuple[int, ...] = ()
    ridge: float | None = None
    scale: float | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    notes: tuple[str, ...] = ()

    @property
    def held_out_accuracy(self) -> float | None:
        """From 0 to 1; None for another task, or if no class has rows to hold out."""
        return self.scores.get("accuracy")

    def metrics(self) -> dict[str, float]:
        """Return the figures under the keys that loggers receive."""
        figures = {name: getattr(self, name) for name in ("rows", "images", "classes", "ridge", "scale", "seconds")}
        figures["absent_classes"] = len(self.absent_classes)
        figures |= {"{}{}held_out_{}".format(*key.rpartition("/")): value for key, value in self.scores.items()}
        return {f"rgc/{name}": float(value) for name, value in figures.items() if value is not None}

    def __str__(self) -> str:
        line = f"RGC {self.status} {', '.join(f'`{name}`' for name in self.heads if name) or 'the head'}"
        if self.status == "solved":
            scores = [
                f"{_SCORE_TITLES.get(score, score)} {value:{'.3f' if score == 'r2' else '.1%'}}"
                + (head and f" (`{head}`)")
                for (head, _, score), value in ((key.rpartition("/"), value) for key, value in self.scores.items())
            ]
            unit = "classes" if self.task != "regression" else "output" if self.classes == 1 else "outputs"
            source = "" if self.images is None else f" of {self.images:,} images"
            line += (
                f" for {self.task}: {self.rows:,} rows{source}, {self.classes:,} {unit}, ridge {self.ridge:.3g}, "
                f"scale {self.scale:.3g}, held-out {', '.join(scores) or 'score unknown'}, {self.seconds:.1f} s"
            )
        notes = list(self.notes)
        if self.absent_classes and self.status == "solved":
            shown = ", ".join(map(str, self.absent_classes[:10])) + (", ..." if self.absent_classes[10:] else "")
            notes.append(f"Classes absent from the pass: {shown}.")
        return " ".join([f"{line}.", *notes])


class Outcome(NamedTuple):
    report: HeadReport
    change: Change  # verified, but not yet applied
    has_changed: Callable[[], bool] | None = None  # whether features or targets have, if the model may change


def solve_heads(model: nn.Module, options: Options, describe: Callable[[], Job]) -> Outcome:
    """Return the change that gives `model` its heads. The model itself is left as it was."""
    started = time.perf_counter()
    try:
        check_model(model)
        with torch.inference_mode(False), isolated_randomness(device_of(model)):
            job = describe()
            with isolated_randomness(device_of(model), job.loader, *(job.own or ())[:1]):
                report, change, has_changed = _solve_and_verify(job)
    except HeadInitError as error:
        if options.on_unsupported == "raise":
            raise
        return Outcome(HeadReport(status="skipped", notes=(str(error),)), Change({}))
    return Outcome(replace(report, seconds=time.perf_counter() - started), change, has_changed)


def _solve_and_verify(job: Job) -> Outcome:
    choices = ['norm_stats="running"'] * (job.options.norm_stats == "running" and bool(training_norms(job.model)))
    choices += ["dataloader= or forward="] * (job.own is not None)
    with preserved(job.model):
        found = run_pass(job)
        solutions, kept = job.ranks.first(lambda: _solve(job, found))
        mismatches, notes = verify(job, found, solutions, bool(choices))

    for name, (description, mended) in mismatches.items():
        if choices:
            notes.append(f"{description}. With {' and '.join(choices)}, the features are not those of training.")
            warnings.warn(notes[-1], stacklevel=1)
        elif mended is not None:
            solutions[name] = mended
        elif not (job.dropout or isinstance(job.loader, Iterator)) and job.will_train:
            return _solve_and_verify(replace(job, dropout=True))
        else:
            raise HeadInitError(f"{description}. The closed form does not suit this step, so the head is as it was.")
    notes += ["The head was solved with dropout on, because training's loss was too high without."] * job.dropout
    notes += [reason if len(found.tasks) == 1 else f"`{name}`: {reason}" for name, reason in kept.items()]
    report = HeadReport(status="kept", heads=tuple(found.tasks), notes=(*job.notes, *found.notes, *notes))
    if not solutions:
        return Outcome(report, Change({}))

    # A head that keeps anything has learned it under the present running statistics.
    values = {} if kept or not all(each.is_whole for each in solutions.values()) else dict(found.statistics)
    scores, notes = {}, list(report.notes)
    for place, (name, solution) in enumerate(solutions.items()):
        values |= found.tasks[name].values(solution)
        notes += solution.notes
        if solution.score is not None:
            scores[f"{name}/" * bool(place) + found.tasks[name].score_name] = solution.score
    change = change_with_copies(job.model, job.holders, values, found.in_loss)
    notes += ["Its copies, such as a weight average, have the same head."] * (len(change.values) > len(values))
    name, main = next(iter(solutions.items()))
    figures = {figure: getattr(main, figure) for figure in ("rows", "classes", "absent_classes", "ridge", "scale")}
    figures |= {"task": found.tasks[name].name, "images": found.images, "scores": scores}
    report = replace(report, status="solved", notes=tuple(dict.fromkeys(notes)), **figures)
    if not job.may_change:
        return Outcome(report, change)
    with change.applied():
        return Outcome(report, change, watch(job, found))


def _solve(job: Job, found: FeaturePass) -> tuple[dict[str, Solution], dict[str, str]]:
    """Return the solutions, with whatever their heads have learned left in them, and why the other heads are kept."""
    options, heads = job.options, {name: task.head for name, task in found.tasks.items()}
    references = reference_heads(job.model, heads, options.reference) if options.calibration == "pretrained" else {}
    solutions, kept = {}, {}
    for name, task in found.tasks.items():
        old = task.head.read()
        to_write = task.head.values(LinearHead(*map(torch.zeros_like, old)))
        if job.trainable and not job.trainable.issuperset(to_write) and not options.overwrite:
            kept[name] = f"It is frozen. {_OVERWRITE}"
            continue
        is_final = options.calibration == "auto" and not (job.will_train and task.wiring.backbone_trains)
        calibration = "predictive" if is_final else options.calibration
        solution = task.solve(Conditions(calibration, bool(found.statistics), references.get(name)))
        if options.overwrite or not (learned := learned_outputs(task.head, old, solution, task.is_softmax)).any():
            if task.wiring.is_shared:
                kept[name] = SEVERAL_TASKS
            elif solution.obstacle:
                kept[name] = solution.obstacle
            elif options.overwrite or are_independent(old.weight):
                solutions[name] = solution
            else:
                note = "Its weights looked trained, but not on these labels, so they were replaced."
                solutions[name] = replace(solution, notes=(*solution.notes, note))
        elif learned[solution.present].all() or (head := task.extend(solution, old, learned)) is None:
            kept[name] = f"It is trained already. {_OVERWRITE}"
        else:
            count = f"{int(learned.sum()):,} of its {len(learned):,}"
            notes = *solution.notes, f"{count} outputs are trained already, and keep their weights."
            solutions[name] = replace(solution, head=head, is_whole=False, score=None, absent_classes=(), notes=notes)
    if not solutions and (shared := [name for name in kept if kept[name] is SEVERAL_TASKS]):
        raise HeadInitError(f"`{shared[0]}` cannot be solved. {SEVERAL_TASKS}")
    return solutions, kept
