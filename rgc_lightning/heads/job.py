"""What every step of a head initialisation is given."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.trace import Step
from rgc_lightning.tasks.task import Options, RunLength


@dataclass(frozen=True)
class Job:
    """A model whose heads are to be solved, and what is known of how it is going to be trained."""

    model: nn.Module
    options: Options
    ranks: Ranks
    loader: Iterable[Any]  # the batches to solve from
    step: Step  # what to run on them
    trainable: set[Tensor]
    run: RunLength = field(default_factory=RunLength)
    will_train: bool = True  # False if no step is going to be taken
    same_on_all_ranks: bool = False  # whether `loader` has yet to be shared among the ranks
    own: tuple[Iterable[Any], Step] | None = None  # training's loader and step, if the user has given the pass others
    has_loss: bool = True  # whether `step` takes a detector as far as its loss
    holders: Iterable[Any] = ()  # objects beside the model that may hold averages of its weights
    may_change: bool = False  # whether a hook of the user's runs between the solve and the first step
    dropout: bool = False  # whether it stays on in the pass
    progress: bool = True
    notes: tuple[str, ...] = ()
