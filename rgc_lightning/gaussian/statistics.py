"""Running class means and a pooled covariance."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from rgc_lightning.devices import float64_device, is_host, send
from rgc_lightning.errors import HeadInitError

_PANEL = 256
MAX_FEATURES = 16_384
MAX_WEIGHTS = MAX_FEATURES**2  # 2 GiB in float64, for the covariance and for the means alike


def _divisor(mass: Tensor) -> Tensor:
    return mass.where(mass > 0, 1)


class ClassStatistics:
    """Class counts, class means and the pooled within-class covariance of a stream of rows, in float64.

    Moments are taken about one feature vector of each class, so neither a large offset nor far-apart classes cost
    precision. The state follows the first features to their device, unless `device` or `to` has chosen one.

    An update never waits for an accelerator. Bad rows therefore raise at once on the CPU, and elsewhere when a result
    is read.
    """

    def __init__(self, num_features: int, num_classes: int, device: torch.device | str | None = None) -> None:
        if num_features < 1 or num_classes < 1:
            raise ValueError(f"Expected at least one feature and one class, got {num_features} and {num_classes}.")
        if num_features > MAX_FEATURES or num_features * num_classes > MAX_WEIGHTS:
            raise HeadInitError(
                f"A head with {num_features:,} features and {num_classes:,} classes is too wide for memory: the limit "
                f"is {MAX_FEATURES:,} features and {MAX_WEIGHTS:,} weights. Pool or project the features first."
            )
        self.num_features = num_features
        self.num_classes = num_classes
        self._placed, self._is_checked = device is not None, True
        self._counts = torch.zeros(num_classes, dtype=torch.int64, device=float64_device(device or "cpu"))
        self._bad_rows = self._counts.new_zeros(2)  # with a label out of range, with non-finite features
        self._mass = self._counts.double()
        self._origins = self._mass.new_zeros(num_classes, num_features)
        self._sums = torch.zeros_like(self._origins)
        self._products = self._mass.new_zeros(num_features, num_features)

    @property
    def device(self) -> torch.device:
        return self._counts.device

    def to(self, device: torch.device | str) -> Self:
        """Move the state to `device` (the CPU in place of MPS)."""
        for name in ("_counts", "_mass", "_origins", "_sums", "_products", "_bad_rows"):
            setattr(self, name, getattr(self, name).to(float64_device(device)))
        self._placed = True
        return self

    def update(
        self, features: Tensor, labels: Tensor, mask: Tensor | None = None, weights: Tensor | None = None
    ) -> Self:
        """Add `features` [N, D] with integer `labels` [N]. Rows where the boolean `mask` [N] is false are left out.

        With positive `weights` [N], a row counts as that many in everything but `counts`.
        """
        self._check_shapes(features, labels)
        if not len(features):
            return self
        if not self._placed:
            self.to(features.device)
        rows = features.detach().to(self.device).to(torch.float64, copy=True)
        labels = send(labels, self.device).long()
        mask = torch.ones_like(labels, dtype=torch.bool) if mask is None else send(mask, self.device)

        faults = torch.stack([(labels < 0) | (labels >= self.num_classes), ~rows.sum(1).isfinite()])
        bad_rows = (faults & mask).sum(1)
        if is_host(self.device):
            self._refuse(bad_rows)
        self._bad_rows += bad_rows
        self._is_checked = False

        labels = labels.clamp(0, self.num_classes - 1)
        self._set_new_origins(rows, labels, mask)
        rows.sub_(self._origins[labels]).masked_fill_(~mask[:, None], 0)
        self._counts.index_add_(0, labels, mask.long())
        mass = mask.double() if weights is None else send(weights, self.device).double().where(mask, 0)
        self._mass.index_add_(0, labels, mass)
        self._sums.index_add_(0, labels, rows if weights is None else mass[:, None] * rows)
        if weights is not None:
            rows.mul_(mass.sqrt()[:, None])
        # The product is symmetric, so only the blocks from the diagonal rightwards are added; `scatter` mirrors them.
        for start in range(0, self.num_features, _PANEL):
            self._products[start : start + _PANEL, start:].addmm_(rows[:, start : start + _PANEL].T, rows[:, start:])
        return self

    def merge(self, other: "ClassStatistics") -> Self:
        """Add every row that `other` has seen, leaving `other` as it is."""
        if (other.num_features, other.num_classes) != (self.num_features, self.num_classes):
            raise ValueError(
                f"Expected statistics of {self.num_features} features and {self.num_classes} classes, "
                f"got {other.num_features} and {other.num_classes}."
            )
        if not self._placed and other._placed:
            self.to(other.device)
        mass, means, scatter = (value.to(self.device) for value in (other.mass, other.means, other.scatter))
        self._origins = torch.where(self._counts[:, None] > 0, self._origins, means)
        sums = mass[:, None] * (means - self._origins)
        self._products += scatter + sums.T @ (means - self._origins)
        self._sums += sums
        self._counts += other.counts.to(self.device)
        self._mass += mass
        return self

    def all_reduce(self, total: Callable[[Tensor], Tensor]) -> Self:
        """Merge with the statistics of other processes, given a function that sums a tensor over all of them."""
        mass, means, scatter = self.mass, self.means, self.scatter
        self._counts, self._mass = total(self._counts), total(mass)
        self._origins = total(mass[:, None] * means) / _divisor(self._mass)[:, None]
        shift = means - self._origins
        self._products = total(scatter + (mass[:, None] * shift).T @ shift)
        self._sums.zero_()
        return self

    def check(self) -> None:
        """Raise if a bad row was added. This waits for the device, once after each update."""
        if not self._is_checked:
            self._refuse(self._bad_rows)
        self._is_checked = True

    @property
    def counts(self) -> Tensor:
        """Rows of each class, [K]."""
        self.check()
        return self._counts.clone()

    @property
    def mass(self) -> Tensor:
        """Summed weights of each class's rows, [K]."""
        self.check()
        return self._mass.clone()

    @property
    def means(self) -> Tensor:
        """Class means, [K, D]; zero for a class with no rows."""
        return self._origins + self._sums / _divisor(self.mass)[:, None]

    @property
    def scatter(self) -> Tensor:
        """Sum of the outer products of each row's distance from its class mean, [D, D]."""
        drift = self._sums / _divisor(self.mass).sqrt()[:, None]
        upper = torch.addmm(self._products, drift.T, drift, alpha=-1).triu_()
        return upper + upper.triu(1).T

    @property
    def covariance(self) -> Tensor:
        """Pooled within-class covariance, `scatter` / N, [D, D]."""
        return self.scatter.div_(_divisor(self._mass.sum()))

    def _set_new_origins(self, rows: Tensor, labels: Tensor, mask: Tensor) -> None:
        positions = torch.arange(len(rows), device=self.device).where(mask, -1)
        last_row = torch.full_like(self._counts, -1).scatter_reduce_(0, labels, positions, "amax")
        is_new = (self._counts == 0) & (last_row >= 0)
        self._origins = torch.where(is_new[:, None], rows[last_row], self._origins)

    def _check_shapes(self, features: Tensor, labels: Tensor) -> None:
        if features.ndim != 2 or features.shape[1] != self.num_features:
            raise ValueError(f"Expected `features` of shape [N, {self.num_features}], got {list(features.shape)}.")
        if labels.shape != features.shape[:1] or labels.is_floating_point():
            raise ValueError(
                f"Expected one integer label for each of {len(features)} rows, got {labels.dtype} `labels` of shape "
                f"{list(labels.shape)}. Multi-hot and regression targets have no class means."
            )

    def _refuse(self, bad_rows: Tensor) -> None:
        out_of_range, non_finite = bad_rows.tolist()
        if out_of_range:
            raise HeadInitError(f"{out_of_range} labels are out of range: expected 0 to {self.num_classes - 1}.")
        if non_finite:
            raise HeadInitError(
                f"{non_finite} rows have NaN or infinite features. Check the inputs, the weights and the precision."
            )
