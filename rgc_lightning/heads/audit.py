"""Checks on the labels that only the whole pass can make. Counting them never waits for the device."""

import torch
from torch import Tensor

from rgc_lightning.capture.errors import HeadInitError
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.heads.labels import Pull
from rgc_lightning.heads.layers import Layer, classes_of, outputs_of

_TOTALS = ("relabelled", "out_of_range", "above_one", "pairs", "same_class_pairs")
_TOO_MANY_TO_VANISH = 16  # mixup may take the few rows of a rare class, by chance


class LabelAudit:
    def __init__(self, name: str, head: Layer) -> None:
        self._name, self._is_single_logit = name, outputs_of(head) == 1
        self._given_counts = torch.zeros(classes_of(head), dtype=torch.int64, device=head.weight.device)
        self._totals = {total: self._given_counts.new_zeros(()) for total in _TOTALS}

    def compare(self, given: Tensor, pull: Pull, counted: Tensor, out_of_range: list[Tensor]) -> None:
        """Count how a batch's `given` labels relate to what its loss asks for."""
        self._totals["relabelled"] += (counted & ((pull.classes != given) | (pull.breadth > 1))).sum()
        self._totals["out_of_range"] += sum(out_of_range)
        self._totals["above_one"] += (counted & (given.abs() > 1)).sum()
        in_range = given.clamp(0, len(self._given_counts) - 1)
        self._given_counts.index_add_(0, in_range, (counted & (in_range == given)).long())

    def note_order(self, labels: Tensor) -> None:
        """Count the pairs of rows in a batch, and those of one class."""
        some = labels[:256, None]
        self._totals["pairs"] += len(some) * (len(some) - 1)
        self._totals["same_class_pairs"] += (some == some.T).sum() - len(some)

    def all_reduce(self, ranks: Ranks) -> None:
        self._given_counts = ranks.sum(self._given_counts)
        self._totals = dict(zip(_TOTALS, ranks.sum(torch.stack(list(self._totals.values()))), strict=True))

    def conclude(self, counts: Tensor, uses_batch_statistics: bool) -> list[str]:
        """Return notes for the report, or raise if rows with these class `counts` [K] cannot give a right head."""
        relabelled, out_of_range, above_one, pairs, same_class_pairs = map(int, self._totals.values())
        if out_of_range:
            raise HeadInitError(f"{out_of_range} labels are out of range: expected 0 to {len(counts) - 1}.")
        if not counts.any():
            raise HeadInitError("No row is left to solve the head from: every label is ignored.")
        if above_one and self._is_single_logit:
            raise HeadInitError(f"`{self._name}` has one output, but labels above 1: regression has no class means.")
        if vanished := ((self._given_counts.cpu() >= _TOO_MANY_TO_VANISH) & (counts.cpu() == 0)).nonzero().tolist():
            raise HeadInitError(
                f"The loss never asks `{self._name}` for class {vanished[0][0]}, which the batches have. If the step "
                "changes the labels, pass get_labels= to match; if the outputs are logits of the batch's own labels, "
                "pass forward=. An ordinal head cannot be solved."
            )
        by_chance = float((counts.double() / counts.sum()).square().sum())
        if uses_batch_statistics and same_class_pairs > pairs * (1 + by_chance) / 2:
            raise HeadInitError(
                "The batches come sorted by class, so BatchNorm would subtract each class's mean. Shuffle them, or "
                'pass norm_stats="running".'
            )
        mixed = (
            f"The loss mixed or changed the labels of {relabelled:,} rows, as mixup does; each was counted under the "
            "class that the loss weights most."
        )
        return [mixed] if relabelled else []
