"""What a checkpoint remembers of its data, so that later scores never come from images it was trained on."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from rgc_lightning.images.listing import Listing, Sample

_BYTES_READ = 2**16


def digest(path: Path) -> int:
    """Return a number that tells files apart by content, from their size and their start; -1 if there is no file."""
    try:
        with path.open("rb") as file:
            return path.stat().st_size % 2**31 << 32 | zlib.crc32(file.read(_BYTES_READ))
    except OSError:
        return -1


class Provenance(NamedTuple):
    root: str
    held_out: dict[str, int]  # the digest of each path in a validation split that was made, not given
    trained: torch.Tensor  # the digests of the training files

    @classmethod
    def of(cls, root: Path, listing: Listing, samples: list[Sample]) -> Self:
        """Record `samples`, which are those of `listing` with their final splits."""
        given = {sample.path for sample in listing.samples if sample.split == "val"}
        made = [sample.path for sample in samples if sample.split == "val" and sample.path not in given]
        trained = [digest(listing.folder / sample.path) for sample in samples if sample.split == "train"]
        return cls(str(root), {path: digest(listing.folder / path) for path in made}, torch.tensor(trained))

    @classmethod
    def read(cls, state: dict[str, Any]) -> Self:
        return cls(*(state[name] for name in cls._fields))

    @classmethod
    def find(cls, checkpoint: dict[str, Any]) -> Self | None:
        """Lightning files a data module's state under its class's name, which may be a subclass's."""
        states = (each for each in checkpoint.values() if isinstance(each, dict) and each.keys() >= set(cls._fields))
        return next(map(cls.read, states), None)

    def is_recorded_in(self, state: dict[str, Any]) -> bool:
        is_same_split = (self.root, self.held_out) == (state["root"], state["held_out"])
        return is_same_split and torch.equal(self.trained.cpu(), state["trained"].cpu())

    def was_split_from(self, root: Path, listing: Listing) -> bool:
        """Return whether `listing` is the recorded data, in its place or moved."""
        if str(root) == self.root:
            return True
        # A test table beside the training table shares its folder, so it is the listing that has to hold the files.
        listed = self.held_out.keys() & {sample.path for sample in listing.samples}
        found = sum(digest(listing.folder / path) == self.held_out[path] for path in listed)
        if self.held_out and 2 * found <= len(self.held_out):
            return False
        return 2 * self.count_trained(listing.folder, listing.samples) > len(self.trained)

    def count_trained(self, folder: Path, samples: list[Sample]) -> int:
        digests = torch.tensor([digest(folder / sample.path) for sample in samples], dtype=torch.int64)
        return int((torch.isin(digests, self.trained.cpu()) & (digests >= 0)).sum())
