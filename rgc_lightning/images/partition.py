"""One division of a listing into train, val and test."""

from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rgc_lightning.images.copies import find_copies
from rgc_lightning.images.decode import INFO, digest_of_file
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.lineage import Lineage, name_keys
from rgc_lightning.images.listing import Listing, Sample
from rgc_lightning.images.provenance import Provenance
from rgc_lightning.images.splits import choose_validation, link, roboflow_source, with_groups, with_validation
from rgc_lightning.images.targets import TARGETS


@dataclass(frozen=True, eq=False)
class Partition:
    """The data's own splits, those of the `earlier` run of a checkpoint, or a new stratified one.

    Copies show only once the images are decoded, but how an image is decoded depends on its split. So the split is
    first made from the names alone, and `inspect` decodes each image for the split that it is `expected` in. Only the
    few images that the copies then move are decoded twice.

    It never changes, so what is derived from it is kept with it. Another checkpoint gets another partition.
    """

    root: Path
    listing: Listing
    earlier: Provenance | None
    val_fraction: float
    seed: int
    group_copies: bool
    inspect: Callable[[list[Sample], str], np.ndarray]  # returns the INFO of samples in a split
    derived: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # such as data sets, by all else they depend on

    def follows(self, listing: Listing, earlier: Provenance | None) -> bool:
        is_same_run = earlier is self.earlier or bool(earlier and self.earlier and self.earlier.is_same(earlier))
        return is_same_run and listing is self.listing

    @cached_property
    def stated(self) -> set[str | None]:
        return {sample.split for sample in self.listing.samples}

    @cached_property
    def seems_other_data(self) -> bool:
        """Whether the names suggest that the earlier run was trained on other files than these."""
        if self.earlier is None or self.earlier.root == str(self.root):
            return False
        return self.earlier.held_out.keys().isdisjoint(sample.path for sample in self.listing.samples)

    @cached_property
    def is_other_data(self) -> bool:
        """Whether the contents show that."""
        if self.earlier is None or self.earlier.root == str(self.root):
            return False
        return not self.earlier.is_among(self._earlier_digests)

    @cached_property
    def expected(self) -> list[Sample]:
        """Every sample, with the split that it has unless its contents say otherwise."""
        if "val" in self.stated:
            return with_validation(self.listing.samples, set())
        if self.earlier and not self.seems_other_data:
            return with_validation(self.listing.samples, set(self.earlier.held_out))
        return self._new_split(self._linked(self._pool, None))

    @cached_property
    def samples(self) -> list[Sample]:
        """Every sample with its split. In a split that is made, copies share a group."""
        if self.withdrawn:
            return [each._replace(split="train") if each.path in self.inherited else each for each in self.expected]
        if "val" in self.stated or not (self.earlier or (self.group_copies and self.val_fraction)):
            return self.expected
        if self.earlier and not self.is_other_data:
            return self._earlier_split(self.earlier)
        samples = self._new_split(self._groups, self._inherited_rows)
        # Where each class is a single photo over and over, there is no honest split. The scan says so of this one.
        has_validation = any(sample.split == "val" for sample in samples)
        return samples if has_validation else self._new_split(self._named_groups, self._inherited_rows)

    @cached_property
    def withdrawn(self) -> int:
        """How many files leave the data's own validation split, because an earlier run trained on them."""
        return sum(self._pool[row].split == "val" for row in self._inherited_rows) if "val" in self.stated else 0

    def groups_of(self, samples: list[Sample], infos: np.ndarray) -> list[int]:
        """Return an id for each of `samples`, which copies and the rows of one stated group share."""
        if any(sample.split == "test" for sample in samples):
            return self._linked(samples, self._copies_among(samples, infos))
        return [self._groups[self._rows[sample.path]] for sample in samples]

    def copies_in_training(self, samples: list[Sample], infos: np.ndarray) -> dict[str, str | None]:
        """Return those of the scored `samples` that are copies of a training image, with its path if it is here."""
        digests = self.digests(infos)
        is_trained = self.earlier.are_trained(digests) if self.earlier else np.zeros(len(samples), bool)
        found: dict[str, str | None] = {samples[index].path: None for index in np.flatnonzero(is_trained)}
        if self.is_other_data or not samples:
            return found
        if samples[0].split == "test":
            copies = self._copies_among(self._pool + samples, np.concatenate([self._infos, infos]))
            scored = copies[len(self._pool) :]
        else:
            copies, scored = self._copies, [self._copies[self._rows[sample.path]] for sample in samples]
        originals = {copies[self._rows[each.path]]: each.path for each in self.samples[::-1] if each.split == "train"}
        return found | {each.path: originals[id] for each, id in zip(samples, scored, strict=True) if id in originals}

    def provenance(self, decoding: Decoding, is_fine_tuned: bool) -> Provenance:
        if ("provenance", decoding) not in self.derived:  # every checkpoint asks
            digests = dict(zip(self._rows, self.digests(self._infos).tolist(), strict=True))
            made = [] if "val" in self.stated else [sample.path for sample in self.samples if sample.split == "val"]
            train, task = [each for each in self.samples if each.split == "train"], self.listing.task
            trained = [digests[each.path] for each in train]
            known = self.earlier.after if self.earlier else Lineage()
            lineages = self.lineage, known.with_files(train, trained, task, decoding.legacy)
            split = {path: digests[path] for path in made}, torch.tensor(trained, dtype=torch.long)
            self.derived["provenance", decoding] = Provenance(str(self.root), *split, decoding, task, *lineages)
        found: Provenance = self.derived["provenance", decoding]
        return found._replace(after=found.after._replace(is_fine_tuned=is_fine_tuned or found.after.is_fine_tuned))

    @property
    def lineage(self) -> Lineage:
        """That of the weights which the run starts from."""
        return self.earlier.before if self.earlier else Lineage()

    @cached_property
    def inherited(self) -> frozenset[str]:
        """The paths that the starting weights were trained on, with their copies and groups."""
        if self.earlier is None or not len(self.lineage.keys):
            return frozenset()
        is_inherited = self.lineage.holds(self._infos["digest"])
        if self.lineage.has_format_1:
            is_inherited |= self.lineage.holds(self._legacy_digests)
        if "val" not in self.stated:  # a file that is known by its contents may have been given another's name
            is_known = np.isin(self._earlier_digests, list(self.earlier.held_out.values()))
            is_inherited |= self.lineage.holds(name_keys(self._pool)) & ~is_known
        groups = np.array(self._copies if "val" in self.stated else self._groups, np.int64)
        return frozenset(self._pool[row].path for row in np.flatnonzero(np.isin(groups, groups[is_inherited])))

    @staticmethod
    def digests(infos: np.ndarray) -> np.ndarray:
        """Return the digests by which checkpoints know the files, which in format 1 are not of the whole file."""
        return np.where(infos["legacy_digest"] >= 0, infos["legacy_digest"], infos["digest"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"derived": {}}  # a spawned process maps the cache again rather than receiving a copy

    @cached_property
    def _pool(self) -> list[Sample]:
        """The samples that training and validation share."""
        return [sample for sample in self.listing.samples if sample.split != "test"]

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {sample.path: row for row, sample in enumerate(self._pool)}

    @cached_property
    def _infos(self) -> np.ndarray:
        infos = np.zeros(len(self._pool), INFO)
        for split in ("train", "val"):
            samples = [sample for sample in self.expected if sample.split == split]
            infos[[self._rows[sample.path] for sample in samples]] = self.inspect(samples, split)
        return infos

    @cached_property
    def _earlier_digests(self) -> np.ndarray:
        """The digests by which the earlier run knew the pool's files."""
        is_legacy = self.earlier and self.earlier.is_start and self.earlier.decoding.legacy
        return self._legacy_digests if is_legacy else self.digests(self._infos)

    @cached_property
    def _legacy_digests(self) -> np.ndarray:
        return np.array([digest_of_file(self.listing.folder / each.path, True) for each in self._pool], np.int64)

    @property
    def _inherited_rows(self) -> set[int]:
        return {self._rows[path] for path in self.inherited}

    @cached_property
    def _copies(self) -> list[int]:
        return self._copies_among(self._pool, self._infos)

    @cached_property
    def _groups(self) -> list[int]:
        return self._linked(self._pool, self._copies)

    @property
    def _named_groups(self) -> list[int]:
        return link(len(self._pool), [sample.group for sample in self._pool])

    def _copies_among(self, samples: list[Sample], infos: np.ndarray) -> list[int]:
        digests = infos["digest"]
        ids = find_copies(digests, infos["thumbnail"], infos["geometry"][:, :2]) if self.group_copies else digests
        contents = [id if is_read else None for id, is_read in zip(ids.tolist(), (digests >= 0).tolist(), strict=True)]
        return link(len(samples), contents, self._sources(samples))

    def _sources(self, samples: list[Sample]) -> list[Hashable | None]:
        # Photos of different classes often have one name, such as 1.jpg.
        sources = [roboflow_source(sample.path) if self.group_copies else None for sample in samples]
        return [source and (source, sample.label) for source, sample in zip(sources, samples, strict=True)]

    def _linked(self, samples: list[Sample], copies: list[int] | None) -> list[int]:
        known: Any = copies if copies and self.group_copies else self._sources(samples)
        return link(len(samples), known, [sample.group for sample in samples])

    def _new_split(self, groups: list[int], barred: Set[int] = frozenset()) -> list[Sample]:
        pool = with_groups(self._pool, groups)
        return self._with_tests(pool, self._choose_validation(pool, barred))

    def _earlier_split(self, earlier: Provenance) -> list[Sample]:
        """Files that were added since go to training, unless their group is held out or their class is not yet."""
        digests, groups = self._earlier_digests, np.array(self._groups, np.int64)
        pool = with_groups(self._pool, self._groups)
        is_held = earlier.are_held_out(list(self._rows), digests) & ~self.lineage.holds(digests)
        is_held |= np.isin(groups, groups[is_held]) & ~earlier.are_trained(digests)
        held_out = {self._pool[row].path for row in np.flatnonzero(is_held)}
        if earlier.is_start:
            covered = {self._strata[row] for row in np.flatnonzero(is_held)}
            barred = self._inherited_rows | {row for row, stratum in enumerate(self._strata) if stratum in covered}
            held_out |= self._choose_validation(pool, barred)
        return self._with_tests(pool, held_out)

    @cached_property
    def _strata(self) -> list[str]:
        return TARGETS[self.listing.task].strata([sample.label for sample in self._pool])

    def _choose_validation(self, pool: list[Sample], barred: Set[int]) -> set[str]:
        return choose_validation(pool, self._strata, self.val_fraction, self.seed, self.group_copies, barred)

    def _with_tests(self, pool: list[Sample], held_out: set[str]) -> list[Sample]:
        rest = iter(with_validation(pool, held_out))
        return [sample if sample.split == "test" else next(rest) for sample in self.listing.samples]
