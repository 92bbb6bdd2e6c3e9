"""The options that `RGCHeadInit` and `init_head` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from rgc_lightning.gaussian import FitOptions

NormStats = Literal["auto", "running"]


@dataclass(frozen=True, kw_only=True)
class Options(FitOptions):
    """`RGCHeadInit` documents the fields."""

    head: str | Sequence[str] | None = None
    reference: nn.Module | None = None
    norm_stats: NormStats = "auto"
    max_samples: int | Literal["auto"] | None = "auto"
    get_labels: Callable[[Any], Any] | None = None
    forward: Callable[[Any, Any], Any] | None = None
    ignore_index: int = -100
    overwrite: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_samples not in ("auto", None) and not (isinstance(self.max_samples, int) and self.max_samples > 0):
            raise ValueError(f'Expected `max_samples` to be "auto", None or at least 1, got {self.max_samples!r}.')
        if self.reference is not None and self.calibration != "pretrained":
            raise ValueError('`reference` is only used by calibration="pretrained". Pass that too, or leave it out.')

    @property
    def head_names(self) -> list[str]:
        return [self.head] if isinstance(self.head, str) else list(self.head or [])
