"""One division of a listing into train, val and test."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rgc_lightning.images.listing import Listing, Sample
from rgc_lightning.images.provenance import Provenance
from rgc_lightning.images.splits import choose_validation, with_validation


@dataclass(frozen=True, eq=False)
class Partition:
    """The data's own splits, those of the `earlier` run of a checkpoint, or a new stratified one.

    It never changes, so what is derived from it is kept with it. Another checkpoint gets another partition.
    """

    root: Path
    listing: Listing
    earlier: Provenance | None
    val_fraction: float
    seed: int
    decoded: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # data sets, by all else that they depend on

    def follows(self, earlier: Provenance | None) -> bool:
        if earlier is self.earlier:
            return True
        return bool(earlier and self.earlier and self.earlier.is_recorded_in(earlier._asdict()))

    @cached_property
    def is_other_data(self) -> bool:
        """Whether the earlier run was trained on other files than these."""
        return self.earlier is not None and not self.earlier.was_split_from(self.root, self.listing)

    @cached_property
    def samples(self) -> list[Sample]:
        samples = self.listing.samples
        if any(sample.split == "val" for sample in samples):
            return with_validation(samples, set())
        if self.earlier and not self.is_other_data:
            return with_validation(samples, set(self.earlier.held_out))
        candidates = [sample for sample in samples if sample.split != "test"]
        return with_validation(samples, choose_validation(candidates, self.val_fraction, self.seed))

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.of(self.root, self.listing, self.samples)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"decoded": {}}  # a spawned process maps the cache again rather than receiving a copy
