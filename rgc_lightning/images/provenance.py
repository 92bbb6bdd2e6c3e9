"""What a checkpoint remembers of its data, so that later scores never come from images it was trained on."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from rgc_lightning.images import format_1
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.lineage import Lineage
from rgc_lightning.images.listing import Task


class Provenance(NamedTuple):
    root: str
    held_out: dict[str, int]  # the digest of each path in a validation split that was made, not given
    trained: torch.Tensor  # the digests of the training files
    decoding: Decoding
    task: Task
    before: Lineage  # of the weights that the run started from
    after: Lineage  # of its own
    is_start: bool = False  # whether a new run starts from its weights; if not, it is resumed or scored

    @classmethod
    def read(cls, state: dict[str, Any]) -> Self:
        state = format_1.DATA_STATE | state
        decoding = Decoding(**state["decoding"])
        trained = state["trained"].cpu()
        before, after = Lineage(), Lineage(trained[trained >= 0], has_format_1=decoding.legacy, is_fine_tuned=True)
        if "after" in state:
            before, after = Lineage.read(state["before"]), Lineage.read(state["after"])
        return cls(state["root"], state["held_out"], trained, decoding, state["task"], before, after)

    @classmethod
    def find(cls, checkpoint: dict[str, Any]) -> Self | None:
        """Lightning files a data module's state under its class's name, which may be a subclass's."""
        keys = {"root", "held_out", "trained"}
        return next(
            (cls.read(each) for each in checkpoint.values() if isinstance(each, dict) and keys <= {*each}), None
        )

    def state_dict(self) -> dict[str, Any]:
        parts = {"decoding": asdict(self.decoding), "before": self.before._asdict(), "after": self.after._asdict()}
        return {name: value for name, value in self._asdict().items() if name != "is_start"} | parts

    def as_start(self) -> Self:
        """Return what a new run inherits from this one. It shares no memory with the checkpoint's file."""
        return self._replace(trained=self.trained.clone(), before=self.after, is_start=True)

    def without_split(self) -> Self:
        """Keep only which files the weights were trained on."""
        return self._replace(root="", held_out={}, trained=self.trained[:0])

    def is_same(self, other: "Provenance") -> bool:
        return self[:2] == other[:2] and self.is_start == other.is_start and torch.equal(self.trained, other.trained)

    def are_trained(self, digests: np.ndarray) -> np.ndarray:
        return self.after.holds(digests)

    def are_held_out(self, paths: Sequence[str], digests: np.ndarray) -> np.ndarray:
        """Find the held-out files by their contents, or else by their paths. No trained file is among them."""
        recorded = np.array([self.held_out.get(path, -2) for path in paths], np.int64)
        is_moved = np.isin(digests, list(self.held_out.values())) & (digests >= 0)
        return (recorded == digests) | ((is_moved | (recorded != -2)) & ~self.are_trained(digests))

    def is_among(self, digests: np.ndarray) -> bool:
        """Return whether files with `digests` are the recorded data: most of its training and held-out files."""
        recorded = (self.trained.numpy(), np.array(list(self.held_out.values()), np.int64))
        shares = [np.isin(each, digests[digests >= 0]).mean() for each in recorded if len(each)]
        return min(shares, default=0) > 0.5
