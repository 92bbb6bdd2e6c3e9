"""How a detector's classification layer scores objects against the background, and the loss on those scores."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_LIKELY_SPREAD = 10.0  # of calibrated logits; as a weak prior, it bounds the scale on separable rows
_SMALLEST_SPREAD = 0.05  # keeps the ranking when the rows show no signal


@dataclass(frozen=True)
class Scoring:
    """The layout of a layer with `anchors` times `classes` outputs, anchor by anchor.

    Rows are labelled by cell. Each anchor has a cell for each class, and a sigmoid head one more for the background.

    Attributes:
        classes: Outputs for each anchor.
        anchors: Predictions that share one feature row.
        background_class: The class of a softmax that means "no object"; None for one sigmoid a class.
        focal_alpha: The sigmoid loss's weight on a positive, against 1 - alpha on a negative.
        focal_gamma: Its exponent; zero gives binary cross-entropy.
    """

    classes: int
    anchors: int = 1
    background_class: int | None = None
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0

    @property
    def is_softmax(self) -> bool:
        return self.background_class is not None

    @property
    def background(self) -> int:
        """The background's place among an anchor's cells."""
        return self.classes if self.background_class is None else self.background_class

    @property
    def cells(self) -> int:
        """Cells for each anchor."""
        return self.classes + (not self.is_softmax)

    def logits(self, weight: Tensor, bias: Tensor, features: Tensor, cells: Tensor) -> Tensor:
        """Return each row's logits [N, K] at its own anchor, for a layer's `weight` [A * K, D] and `bias` [A * K]."""
        logits = weight.new_empty(len(features), self.classes)
        for anchor, (rows, offsets) in enumerate(
            zip(weight.split(self.classes), bias.split(self.classes), strict=True)
        ):
            own = cells // self.cells == anchor
            logits[own] = F.linear(features[own].to(weight), rows, offsets)
        return logits

    def loss(self, logits: Tensor, cells: Tensor, weights: Tensor, usable: Tensor | None = None) -> Tensor:
        """Return the weighted sum of the rows' losses, over the `logits` [N, K] that are `usable` [N, K]."""
        labels = cells % self.cells
        usable = torch.ones_like(logits, dtype=torch.bool) if usable is None else usable
        if self.is_softmax:
            return weights @ F.cross_entropy(logits.masked_fill(~usable, -torch.inf), labels, reduction="none")
        positive = labels[:, None] == torch.arange(self.classes, device=labels.device)
        balance = torch.where(positive, self.focal_alpha, 1 - self.focal_alpha) * usable
        return weights @ (balance * self._focal(logits.where(positive, -logits))).sum(1)

    def best_constants(self, shares: Tensor) -> Tensor:
        """Return the logits [A, K] with the least loss if no feature is known, but each cell's `shares` [A, cells]."""
        if self.is_softmax:
            return shares.log()
        # The focal loss is not least at the frequencies, and its minimum has no closed form.
        trials, positives = torch.linspace(-20, 20, 401).to(shares), shares[:, : self.classes, None]
        losses = self.focal_alpha * positives * self._focal(trials)
        losses += (1 - self.focal_alpha) * (1 - positives) * self._focal(-trials)
        return trials[losses.argmin(2)]

    def calibrate(self, logits: Tensor, cells: Tensor, weights: Tensor, usable: Tensor) -> tuple[float, float, float]:
        """Return the scale and shared bias (zero for a softmax) at which `logits` lose least, and that loss."""
        is_object = cells % self.cells != self.background
        # In these units an object row weighs about 1, which the prior on the spread assumes.
        weights = weights / weights[is_object].sum()
        prior = 1 / (2 * _LIKELY_SPREAD**2 * int(is_object.sum()))
        centre = 0.0 if self.is_softmax else float(logits[usable].median())
        spread = float((logits - centre)[usable].square().mean().sqrt()) or 1.0
        standard = (logits - centre) / spread
        # Sigmoids start at the objects' share, or the background's loss would swamp the first steps.
        unknowns = torch.stack([weights.new_zeros(()), -weights.sum().log()]).requires_grad_()
        optimizer = torch.optim.LBFGS([unknowns], max_iter=40, tolerance_change=1e-7, line_search_fn="strong_wolfe")

        def current() -> tuple[Tensor, Tensor]:
            return _SMALLEST_SPREAD + F.softplus(unknowns[0]), unknowns[1] * (not self.is_softmax)

        def closure() -> Tensor:
            optimizer.zero_grad()
            scale, bias = current()
            loss = self.loss(scale * standard + bias, cells, weights, usable) + prior * scale.square()
            loss.backward()
            return loss.detach()

        optimizer.step(closure)
        scale, bias = (float(part.detach()) for part in current())
        loss = float(self.loss(scale * standard + bias, cells, weights, usable))
        return scale / spread, bias - scale * centre / spread, loss

    def _focal(self, margins: Tensor) -> Tensor:
        return -(self.focal_gamma * F.logsigmoid(-margins)).exp() * F.logsigmoid(margins)
