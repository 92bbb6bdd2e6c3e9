"""Numbers for each sample, under squared error, L1, Huber or any other loss that is least at the target."""

from typing import override

import torch
from torch import Tensor

from rgc_lightning.capture.layers import Head
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import FeatureSummary, LinearHead, Rows
from rgc_lightning.gaussian.discriminant import absorb_bias
from rgc_lightning.gaussian.least_squares import LeastSquares
from rgc_lightning.gaussian.robust import robust_fit
from rgc_lightning.tasks.task import Conditions, Options, Response, Solution, StepTask, Wiring, is_mostly

_HELD_OUT_VALUES = 2**22
# Targets are searched for on the scale asinh(value / _SMALLEST), which is logarithmic on both sides of zero.
_SMALLEST, _HALF_RANGE, _BISECTIONS = 1e-12, 64.0, 25


class Regression(StepTask):
    """Ridge regression, with the penalty chosen by leave-one-out."""

    name, score_name = "regression", "r2"
    most_held_out, missing_at_random = 4096, True
    rescales_batches = False  # under a relative error, one small target may rightly outweigh whole batches

    def __init__(self, head: Head, wiring: Wiring, options: Options) -> None:
        super().__init__(head, wiring, options)
        self.refuse_classifier_options()
        capacity = max(256, min(self.most_held_out, _HELD_OUT_VALUES // head.num_outputs))
        self.summaries = [FeatureSummary(head.num_features, head.num_outputs, capacity, head.device, real_targets=True)]
        self._extremes = torch.full((2, head.num_outputs), -torch.inf, device=head.device)  # of -targets and targets

    @classmethod
    @override
    def matches(cls, response: Response) -> bool:
        if not response.is_pooled or response.call.feeds_layer:
            return False
        targets, below, above = _minima(response)
        is_minimum = (below <= 0) & (above >= 0) & (below < above) & (targets.abs() < 1e14)
        is_penalty = targets.abs().max() < 1e3 * _SMALLEST  # on the outputs' size
        return is_mostly(is_minimum, (below != 0) | (above != 0) | (response.gradient(1) != 0), 0.9) and not is_penalty

    @override
    def read(self, response: Response) -> tuple[Tensor, Tensor]:
        targets, below, above = _minima(response)
        self.counts["not finite"] += (below + above).isnan().any(2).sum()
        known = below < above
        # A target at the limit of a sigmoid or an exponential, such as a count of 0, is found where floats underflow.
        is_at_limit = ((below == 0) | (above == 0)) & (above - below < 0.01 * response.gradient(0).abs())
        signed = torch.stack([-targets, targets]).where(known & ~is_at_limit, -torch.inf)
        self._extremes = torch.maximum(self._extremes, signed.amax((1, 2)))
        lowest, highest = self._extremes.nan_to_num(neginf=0) + 1 / response.wiring.gain
        targets = targets.clamp(-lowest, highest).where(is_at_limit, targets)

        # Far from its target, a robust loss has a constant slope, which is the row's weight.
        far, farther = (response.gradient(targets + multiple * _magnitudes(targets)) for multiple in (1, 2))
        is_robust = (~known | ((farther - far).abs() < 0.1 * far)).all()
        self.counts["robust"] += 2 * is_robust.long() - 1
        return targets, far.where(is_robust, 1).where(known, 0)

    @override
    def solve(self, conditions: Conditions) -> Solution:
        if self.counts["not finite"]:
            raise HeadInitError(f"The loss is NaN for {self.counts['not finite']} rows. Check their targets.")
        model = LeastSquares(self.summaries[0], self.missing_at_random)
        if not (rows := int(model.count)):
            raise HeadInitError("No row is left to solve the head from: the loss ignores every target.")
        fit, sample = model.fit(self.options.ridge), self.summaries[0].sample
        head, ridge, held_out = robust_fit(fit, sample, self.options.ridge) if self.counts["robust"] > 0 else fit
        judged = held_out or sample._replace(features=head.logits(sample.features.double()))
        head, figures = self._calibrated(head, judged, conditions)
        if self.head.bias is None:
            head = absorb_bias(head, model.centre, model.covariance)
        extremes = torch.stack([sample.targets, -sample.targets]).where(sample.weights > 0, -torch.inf).amax(1)
        scale, score, skill, varies = torch.cat([figures.nan_to_num(), (extremes.sum(0) > 0).any()[None]]).tolist()
        present = self._present(model).cpu()
        return Solution(
            head=head.to("cpu"),
            ridge=ridge,
            scale=scale,
            score=score if held_out else None,
            skill=skill if held_out else 0.0,
            rows=rows,
            classes=self.head.num_outputs,
            absent_classes=tuple((~present).nonzero().flatten().tolist()),
            present=present,
            descent=model.cross.cpu(),
            centre=model.centre.cpu(),
            obstacle=None if varies else "The targets are all the same, so there is nothing to fit.",
        )

    def _present(self, model: LeastSquares) -> Tensor:
        return model.known > 0

    def _calibrated(self, head: LinearHead, rows: Rows, conditions: Conditions) -> tuple[LinearHead, Tensor]:
        """Return the head to write, and its scale, score and skill [3], given `rows` with held-out predictions."""
        known = rows.weights > 0
        mean = rows.targets.where(known, 0).double().sum(0) / known.sum(0)
        error, spread = ((rows.targets - each).where(known, 0).square().sum(0) for each in (rows.features, mean))
        r2 = (1 - error / spread.where(spread > 0, torch.nan)).nanmean()
        return head, torch.stack([torch.ones_like(r2), r2, r2])


def _minima(response: Response) -> tuple[Tensor, Tensor, Tensor]:
    """Return the outputs at which the loss is least, and its gradient a little below and a little above them.

    Bisection on the gradient's sign needs to know neither the loss nor the unit, and sees through whatever the step
    does to the outputs. Where the gradient vanishes or overflows, as behind a sigmoid or an exponential, it turns back.
    """
    place = torch.zeros(response.shape, device=response.head.device)
    for step in range(1, _BISECTIONS + 1):
        gradient = response.gradient(_SMALLEST * place.sinh())
        is_too_high = torch.where(gradient.isfinite() & (gradient != 0), gradient > 0, place > 0)
        place = place + torch.where(is_too_high, -1, 1) * (_HALF_RANGE / 2**step)
    targets = _SMALLEST * place.sinh()
    margin = 0.05 * _magnitudes(targets)
    return targets, response.gradient(targets - margin), response.gradient(targets + margin)


def _magnitudes(targets: Tensor) -> Tensor:
    """Return a distance for each of `targets` [B, P, K] that is large beside it and beside its output's others."""
    typical = targets.abs().mean((0, 1))
    # Targets of zero, as a constant column's are once it is standardised, have no unit.
    return targets.abs() + typical.where(typical > 1e3 * _SMALLEST, 1)
