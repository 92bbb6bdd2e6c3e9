"""What a network's weights have been trained on, over all the runs that led to them."""

import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rgc_lightning.images.cache import key_of
from rgc_lightning.images.listing import Sample, Task
from rgc_lightning.images.targets import TARGETS

_EXAMPLES = 9


class Lineage(NamedTuple):
    """By default, that of weights which have seen none of the user's images.

    Attributes:
        keys: The digest of each training file, and its `name_keys`.
        examples: The digests of a few files of each class.
        has_format_1: Whether some digests are of checkpoint format 1.
        is_fine_tuned: Whether the backbone was trained on any of the files, and not only the head.
    """

    keys: torch.Tensor = torch.zeros(0, dtype=torch.int64, device="cpu")
    examples: dict[str, list[int]] = {}  # noqa: RUF012 - it is never changed
    has_format_1: bool = False
    is_fine_tuned: bool = False

    @classmethod
    def read(cls, state: dict[str, Any]) -> "Lineage":
        return cls(**state | {"keys": state["keys"].to("cpu", copy=True)})  # it must not keep the checkpoint mapped

    def holds(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self.keys.numpy())

    def with_files(self, samples: Sequence[Sample], digests: Sequence[int], task: Task, legacy: bool) -> "Lineage":
        """Return this lineage after a run on `samples`."""
        by_label: dict[str, list[int]] = {}
        for sample, digest in zip(samples, digests, strict=True):
            by_label.setdefault(sample.label, []).append(digest)
        by_class: dict[str, list[int]] = {}
        for label, members in by_label.items():
            for name in TARGETS[task].count([label]):
                by_class.setdefault(name, []).extend(members)
        examples = {name: sorted(members)[-_EXAMPLES:] for name, members in by_class.items()}
        keys = torch.from_numpy(np.union1d(self.keys, np.r_[np.array(digests, np.int64), name_keys(samples)]))
        return Lineage(keys[keys >= 0], self.examples | examples, self.has_format_1 or legacy, self.is_fine_tuned)


def name_keys(samples: Sequence[Sample]) -> np.ndarray:
    """Return a number for each path and label, which a file keeps when it is resized or saved in another format."""
    return np.array([key_of(posixpath.splitext(each.path)[0], each.label) for each in samples], np.int64)
