"""What every kind of head is given, and what it has to provide."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import Tensor, nn

from rgc_lightning.arguments import expect_one_of
from rgc_lightning.capture.layers import Head
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.trace import Call, Counts, Trace
from rgc_lightning.devices import send
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import FeatureSummary, LinearHead, Rows
from rgc_lightning.gaussian.discriminant import Priors, Ridge

Calibration = Literal["auto", "predictive", "pretrained", "none"]
NormStats = Literal["auto", "running"]
OnUnsupported = Literal["raise", "skip"]
Solver = Literal["gaussian", "logistic"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that `RGCHeadInit` and `init_head` share. `RGCHeadInit` documents them."""

    head: str | Sequence[str] | None = None
    ridge: Ridge = "auto"
    calibration: Calibration = "auto"
    reference: nn.Module | None = None
    priors: Priors = "empirical"
    norm_stats: NormStats = "auto"
    solver: Solver = "gaussian"
    max_samples: int | Literal["auto"] | None = "auto"
    get_labels: Callable[[Any], Any] | None = None
    forward: Callable[[Any, Any], Any] | None = None
    ignore_index: int = -100
    overwrite: bool = False
    on_unsupported: OnUnsupported = "raise"

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(type(self)).items():
            if get_origin(hint) is Literal:
                expect_one_of(get_args(hint), **{name: getattr(self, name)})
        if self.ridge != "auto" and not (isinstance(self.ridge, int | float) and 0 <= self.ridge < math.inf):
            raise ValueError(f'Expected `ridge` to be "auto" or a number of at least 0, got {self.ridge!r}.')
        if self.max_samples not in ("auto", None) and not (isinstance(self.max_samples, int) and self.max_samples > 0):
            raise ValueError(f'Expected `max_samples` to be "auto", None or at least 1, got {self.max_samples!r}.')
        if self.reference is not None and self.calibration != "pretrained":
            raise ValueError('`reference` is only used by calibration="pretrained". Pass that too, or leave it out.')

    @property
    def head_names(self) -> list[str]:
        return [self.head] if isinstance(self.head, str) else list(self.head or [])


class RunLength(NamedTuple):
    """In samples; infinite if unknown."""

    training: float = math.inf  # what the run will train on, repeats included
    epoch_limit: float = math.inf  # what an epoch is cut down to, as by `limit_train_batches`

    def sample_limit(self, classes: int, fewest: int = 2048, most: int = 20_000, share: float = 0.5) -> int:
        """Return how many samples the pass reads by default: a `share` of the run's, within bounds.

        A forward pass costs a third of a training step, so half of the samples add a sixth to the run at most.
        """
        plain = min(most, max(fewest, share * self.training))
        for_classes = min(max(most, 20 * classes), max(fewest, 10 * classes, share * self.training))
        return int(self.epoch_limit if self.epoch_limit < plain else for_classes)


class Wiring(NamedTuple):
    """How a head is connected to the loss."""

    partners: tuple[str, ...]  # the heads whose outputs are combined into one prediction, itself among them
    gain: float = 1.0  # by which its outputs are multiplied before a softmax or a sigmoid, as by a temperature
    pooled_after: bool = False  # whether it runs on every position, and the loss reads one of them or their mean
    backbone_trains: bool = True
    is_penalised: bool = False  # whether the loss reads its weights too, as an L2 penalty does
    is_shared: bool = False  # whether a softmax takes some of its outputs, and another loss the others


class Response:
    """How the loss of one batch responds to one head. Outputs are [B, P, K], for P positions of each sample.

    Attributes:
        labels: The batch's class indices [B], if it has some that are meant for this head.
    """

    def __init__(self, trace: Trace, head: Head, wiring: Wiring, labels: Tensor | None = None) -> None:
        self.trace, self.head, self.wiring, self.labels = trace, head, wiring, labels
        self.call = trace.calls[head.name, 0]
        self._outputs = head.by_position(self.call.outputs.detach())
        self.is_pooled = self._outputs.shape[1] == 1 or wiring.pooled_after
        self.shape = len(self._outputs), 1 if self.is_pooled else self._outputs.shape[1], self._outputs.shape[2]
        self._constants: dict[float, Tensor] = {}

    def gradient(self, outputs: Tensor | float) -> Tensor:
        """Return a multiple of the loss's gradient if the head and its partners gave these `outputs`."""
        gradient = self._at_constant(outputs) if isinstance(outputs, int | float) else self.at_positions(outputs)
        return gradient.sum(1, keepdim=True) if self.wiring.pooled_after else gradient

    def at_logit(self, logit: float) -> Tensor:
        """Return the gradient where the softmax or sigmoid is given this `logit` everywhere."""
        return self.gradient(logit / self.wiring.gain)

    def at_positions(self, outputs: Tensor) -> Tensor:
        """Like `gradient`, but for each position even if the loss pools them."""
        values = self.head.like(self.call.outputs, outputs.expand(self._outputs.shape))
        keys = {(name, 0): values for name in self.wiring.partners}
        return self.head.by_position(self.trace.gradient((self.head.name, 0), keys))

    def pooling(self) -> Tensor:
        """Return each position's share [B, P, 1] in what the loss reads of its sample."""
        pull = (self._at_constant(0).abs() + self._at_constant(1).abs()).sum(2, keepdim=True)
        return pull / pull.sum(1, keepdim=True).clamp(min=1e-30)

    def features(self) -> Tensor:
        """Return the features [B, D] of a head that `is_pooled`."""
        features = self.head.by_position(self.head.features(self.call.inputs))
        return (features * self.pooling()).sum(1) if self.wiring.pooled_after else features[:, 0]

    def _at_constant(self, value: float) -> Tensor:
        if value not in self._constants:
            self._constants[value] = self.at_positions(self._outputs.new_full((), value))
        return self._constants[value]


@dataclass(frozen=True, kw_only=True)
class Solution:
    """A solved head, on the CPU, and what is known of it.

    Attributes:
        score: On held-out rows, by the task's `score_name`.
        skill: The share of the loss of the best constant outputs that it removes on held-out rows.
        present: Whether the data says anything about each output [K].
        descent: The direction [K, D] in which training from zero would first move the weights.
        centre: The mean features [D], if they are known.
        is_whole: False if some outputs keep the weights that they had learned.
        obstacle: Why `head` cannot be written whole, if it cannot.
    """

    head: LinearHead
    ridge: float
    scale: float = 1.0
    score: float | None = None
    skill: float = 0.0
    rows: int
    classes: int
    absent_classes: tuple[int, ...] = ()
    present: Tensor
    descent: Tensor
    centre: Tensor | None = None
    is_whole: bool = True
    obstacle: str | None = None
    notes: tuple[str, ...] = ()


class Reading(NamedTuple):
    """What the heads saw of one batch, by their names."""

    size: int
    responses: dict[str, Any]  # for each head's `Task.add`
    calls: dict[str, Call]
    trace: Trace | None = None  # if the step ran as far as its loss


class Conditions(NamedTuple):
    """What a head is solved for."""

    calibration: Calibration  # "auto" only if the backbone is going to train
    batch_statistics: bool = False  # whether it is going to train with them
    reference: LinearHead | None = None  # for "pretrained"


class Task(ABC):
    """Turns the batches of one head into rows, and those into new weights.

    Attributes:
        summaries: Where `add` puts the rows. They are merged over all ranks before `solve`.
        counts: Anything else that `add` counts, on the device. By the time of `solve`, the totals of all ranks.
    """

    name: ClassVar[str]
    score_name: ClassVar[str]
    by_class: ClassVar[bool] = False  # whether a sample has one class, so that a limit on samples can spare the rare
    is_softmax = False

    summaries: list[FeatureSummary]

    def __init__(self, head: Head, wiring: Wiring, options: Options) -> None:
        self.head, self.wiring, self.options = head, wiring, options
        self.counts: Counts = defaultdict(int)

    def sample_limit(self, run: RunLength) -> int:
        return run.sample_limit(self.head.num_outputs)

    @abstractmethod
    def add(self, response: Any, weights: Tensor, groups: Tensor) -> None:
        """Add a batch without waiting for the device. Its samples' `weights` [B] and `groups` [B] are on the CPU."""

    def targets(self, response: Response) -> Tensor:
        """Return what the loss asks for, and NaN where it asks for nothing. Detectors' tasks are not asked."""
        raise NotImplementedError

    def merge(self, ranks: Ranks) -> None:
        """After the last batch, give every rank the summaries of all rows."""
        for summary in self.summaries:
            ranks.each(summary.finish)
            if ranks.size > 1:
                summary.all_reduce(ranks.sum, ranks.gather, ranks.index)

    @abstractmethod
    def solve(self, conditions: Conditions) -> Solution:
        """Return the new head, or raise `HeadInitError` if the rows cannot give a right one."""

    def extend(self, solution: Solution, old: LinearHead, learned: Tensor) -> LinearHead | None:
        """Return a head that is `old` at the `learned` outputs [K] and solved at the others; None if there is none."""
        return old.where(learned, solution.head)

    def values(self, solution: Solution) -> dict[Tensor, Tensor]:
        """Return the value of each of the model's tensors at which it computes `solution`."""
        return self.head.values(solution.head)

    def refuse_classifier_options(self) -> None:
        for option, value in (("calibration", "pretrained"), ("solver", "logistic")):
            if getattr(self.options, option) == value:
                raise HeadInitError(
                    f'{option}="{value}" is for classifiers, but `{self.head.name}` does {self.name}. Leave it out.'
                )
        if self.head.row_norm:
            raise HeadInitError(f"`{self.head.name}` has weights of fixed length, as only a softmax classifier may.")


class StepTask(Task):
    """A task that is recognised, and whose targets are read, from the gradient of the step's loss."""

    rescales_batches = True  # to a mean weight of 1, because a loss may divide by its batch's total

    @classmethod
    @abstractmethod
    def matches(cls, response: Response) -> bool:
        """Return whether the loss asks this of the head. It may wait for the device."""

    @abstractmethod
    def read(self, response: Response) -> tuple[Tensor, Tensor]:
        """Return the targets and their weights, as `Rows` has them but with [B, P] for N."""

    def targets(self, response: Response) -> Tensor:
        targets, weights = self.read(response)
        return targets.float().where(weights > 0, torch.nan)

    def add(self, response: Response, weights: Tensor, groups: Tensor) -> None:
        targets, strengths = (each[:, 0] for each in self.read(response))
        weights, groups = (send(each, targets.device) for each in (weights, groups))
        if response.labels is not None:
            weights = weights * (response.labels != self.options.ignore_index)
        weights = weighted(strengths, weights) if self.rescales_batches else weights[:, None] * strengths
        self.summaries[0].update(Rows(response.features(), targets, weights, groups))


def weighted(strengths: Tensor, weights: Tensor) -> Tensor:
    """Scale a batch's `strengths` [B, ...] to a mean of 1, and multiply them by its samples' `weights` [B]."""
    return weights.view(-1, *[1] * (strengths.ndim - 1)) * strengths / strengths.mean().clamp(min=1e-30)


def is_mostly(condition: Tensor, among: Tensor, share: float = 0.7) -> bool:
    return bool((condition & among).sum() > share * among.sum())


def is_sigmoid_loss(response: Response) -> bool:
    """Return whether each output has a sigmoid loss: binary cross-entropy, or any other loss on hard targets."""
    far_below, below, middle, above, far_above = map(response.at_logit, (-8, -4, 0, 4, 8))
    if (above - 2 * far_above).abs().sum() < 0.02 * above.abs().sum():
        return False  # the gradient falls as 1 / length, so the loss sees only the outputs' direction
    pushed_to = torch.where(middle < 0, far_above, far_below)
    is_hard = (middle != 0) & (below * middle.sign() >= 0) & (above * middle.sign() >= 0)
    is_hard &= pushed_to.abs() <= 0.02 * middle.abs()
    # Binary cross-entropy's gradient is weight * (sigmoid - target).
    weight = far_above - far_below
    is_soft = (weight > 0) & (far_below <= 0.01 * weight) & (far_above >= -0.01 * weight)
    for logit, gradient in ((0, middle), (2, response.at_logit(2))):
        is_soft &= (far_below + weight / (1 + math.exp(-logit)) - gradient).abs() <= 0.03 * weight
    return is_mostly(is_hard | is_soft, (middle != 0) | (weight != 0))
