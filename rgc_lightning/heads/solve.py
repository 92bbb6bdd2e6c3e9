"""The one way through: find the heads, choose their tasks, stream, solve, write and verify."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor, nn

from rgc_lightning.capture.layers import check_model
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import device_of, isolated_randomness, preserved, training_norms
from rgc_lightning.errors import HeadInitError
from rgc_lightning.heads.feature_pass import FeaturePass, Training, run_pass
from rgc_lightning.heads.verify import verify
from rgc_lightning.tasks.learned import learned_outputs
from rgc_lightning.tasks.reference import reference_heads
from rgc_lightning.tasks.task import Conditions, Options, Solution, Task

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
            source = "" if self.images is None else f" of {self.images:,} images"
            line += (
                f" for {self.task}: {self.rows:,} rows{source}, {self.classes:,} "
                f"{'outputs' if self.task == 'regression' else 'classes'}, ridge {self.ridge:.3g}, "
                f"scale {self.scale:.3g}, held-out {', '.join(scores) or 'score unknown'}, {self.seconds:.1f} s"
            )
        notes = list(self.notes)
        if self.absent_classes and self.status == "solved":
            shown = ", ".join(map(str, self.absent_classes[:10])) + (", ..." if self.absent_classes[10:] else "")
            notes.append(f"Classes absent from the pass: {shown}.")
        return " ".join([f"{line}.", *notes])


def solve_heads(
    model: nn.Module, describe: Callable[[], Training], options: Options, ranks: Ranks
) -> tuple[HeadReport, dict[Tensor, Tensor]]:
    """Return a report, and verified new values for some of `model`'s tensors. The model itself is left as it was."""
    started = time.perf_counter()
    try:
        check_model(model)
        with torch.inference_mode(False), isolated_randomness(device_of(model)):
            training = ranks.own(describe)
            loaders = training.loader, *(training.own or ())[:1]
            data = [getattr(loader, part, None) for loader in loaders for part in ("dataset", "collate_fn")]
            with isolated_randomness(device_of(model), *data):
                report, values = _solve_and_verify(model, training, options, ranks)
    except HeadInitError as error:
        if options.on_unsupported == "raise":
            raise
        return HeadReport(status="skipped", notes=(str(error),)), {}
    return replace(report, seconds=time.perf_counter() - started), values


def _solve_and_verify(
    model: nn.Module, training: Training, options: Options, ranks: Ranks, dropout: bool = False
) -> tuple[HeadReport, dict[Tensor, Tensor]]:
    choices = ['norm_stats="running"'] * (options.norm_stats == "running" and bool(training_norms(model)))
    choices += ["dataloader= or forward="] * (training.own is not None)
    with preserved(model):
        found = run_pass(model, training, options, ranks, dropout)
        outcomes = ranks.first(lambda: _solve(model, found, training, options))
        solutions = {name: each for name, each in outcomes.items() if isinstance(each, Solution)}
        mismatches, notes = verify(model, found, solutions, training, options, ranks, bool(choices))

    notes = [*training.notes, *found.notes, *notes]
    for name, (description, factor, centre) in mismatches.items():
        if choices:
            notes.append(f"{description}. With {' and '.join(choices)}, the features are not those of training.")
            warnings.warn(notes[-1], stacklevel=1)
        elif factor and centre is not None:
            shift = 0.0 if found.tasks[name].head.bias is None else (1 - factor) * centre
            head, scale = solutions[name].head.scaled(factor, shift), factor * solutions[name].scale
            solutions[name] = replace(solutions[name], head=head, scale=scale)
            notes.append(f"{description}, so it was scaled by {factor:g}.")
        elif not (dropout or isinstance(training.loader, Iterator)) and training.will_train:
            return _solve_and_verify(model, training, options, ranks, dropout=True)
        else:
            raise HeadInitError(
                f"{description}. The step does something that the solve cannot follow, so the head is as it was."
            )
    notes += ["The head was solved with dropout on, because training's loss was too high without."] * dropout
    notes += [
        each if len(outcomes) == 1 else f"`{name}`: {each}" for name, each in outcomes.items() if isinstance(each, str)
    ]
    if not solutions:
        return HeadReport(status="kept", heads=tuple(outcomes), notes=tuple(notes)), {}

    # A head that keeps anything has learned it under the present running statistics.
    values = found.statistics if all(getattr(each, "is_whole", False) for each in outcomes.values()) else {}
    scores = {}
    for place, (name, solution) in enumerate(solutions.items()):
        values = values | found.tasks[name].values(solution)
        notes += solution.notes
        if solution.score is not None:
            scores[f"{name}/" * bool(place) + found.tasks[name].score_name] = solution.score
    name, main = next(iter(solutions.items()))
    return HeadReport(
        status="solved",
        heads=tuple(outcomes),
        task=found.tasks[name].name,
        images=found.samples if found.tasks[name].name == "detection" else None,
        scores=scores,
        notes=tuple(dict.fromkeys(notes)),
        **{figure: getattr(main, figure) for figure in ("rows", "classes", "absent_classes", "ridge", "scale")},
    ), values


def _solve(model: nn.Module, found: FeaturePass, training: Training, options: Options) -> dict[str, Solution | str]:
    """Return each head's solution, with whatever the head has learned left in it, or the reason to keep the head."""
    heads = {name: task.head for name, task in found.tasks.items()}
    references = reference_heads(model, heads, options.reference) if options.calibration == "pretrained" else {}

    def solve(name: str, task: Task) -> Solution | str:
        head = task.head
        if training.trainable and training.trainable.isdisjoint(head.layer.parameters()) and not options.overwrite:
            return f"It is frozen. {_OVERWRITE}"
        is_final = options.calibration == "auto" and not (training.will_train and task.wiring.backbone_trains)
        calibration = "predictive" if is_final else options.calibration
        solution = task.solve(Conditions(calibration, bool(found.statistics), references.get(name)))
        old = head.read()
        if options.overwrite or not (learned := learned_outputs(head, old, solution, task.is_softmax)).any():
            return solution.obstacle or solution
        if learned[solution.present].all() or (extended := task.extend(solution, old, learned)) is None:
            return f"It is trained already. {_OVERWRITE}"
        note = f"{int(learned.sum()):,} of its {len(learned):,} outputs are trained already, and keep their weights."
        return replace(
            solution, head=extended, is_whole=False, score=None, absent_classes=(), notes=(*solution.notes, note)
        )

    return {name: solve(name, task) for name, task in found.tasks.items()}
