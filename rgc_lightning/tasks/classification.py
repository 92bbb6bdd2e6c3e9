"""One class for each sample."""

import math
from typing import override

import torch
from torch import Tensor

from rgc_lightning.capture.layers import Head
from rgc_lightning.capture.normalized import with_equal_norms
from rgc_lightning.devices import send
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import FeatureSummary, LinearHead, Rows
from rgc_lightning.gaussian.discriminant import Discriminant, Fit, absorb_bias, match_reference
from rgc_lightning.gaussian.logistic import refine
from rgc_lightning.gaussian.tuning import CrossEntropy, calibrate
from rgc_lightning.tasks.added_classes import with_added_classes
from rgc_lightning.tasks.task import (
    Conditions,
    Options,
    Response,
    Solution,
    StepTask,
    Wiring,
    is_mostly,
    is_sigmoid_loss,
)

_REPORTED_ROWS = 1024  # enough when they only give the report's accuracy
_HELD_OUT_LOGITS = 2**22
_LOGISTIC_VALUES = 2**26  # features or logits, whichever are more
# A head that is sharp enough to predict with leaves little gradient to fine-tune on; see docs/method.md.
_TRAINING_SMOOTHING = 0.1
_SOFTENING, _SOFTENING_UNDER_BATCH_STATISTICS = 0.5, 0.25


class Classification(StepTask):
    """A softmax, a single logit, or a sigmoid for each class against the rest."""

    name, score_name, by_class = "classification", "accuracy", True
    most_held_out, weighs_rows = 4096, False

    def __init__(self, head: Head, wiring: Wiring, options: Options) -> None:
        super().__init__(head, wiring, options)
        self.classes, self.is_softmax = max(2, head.num_outputs), head.num_outputs > 1
        self._held_out = capacity = max(256, min(self.most_held_out, _HELD_OUT_LOGITS // self.classes))
        if options.solver == "logistic":
            capacity = max(capacity, _LOGISTIC_VALUES // max(head.num_features, self.classes, 256))
        elif options.ridge != "auto" and options.calibration in ("none", "pretrained"):
            capacity = min(capacity, _REPORTED_ROWS)
        self.summaries = [FeatureSummary(head.num_features, self.classes, capacity, head.device)]

    @classmethod
    @override
    def matches(cls, response: Response) -> bool:
        if not response.is_pooled:
            return False
        gradient = response.gradient(0)
        if response.shape[2] == 1:
            if gradient.sum().abs() < 0.01 * gradient.abs().sum() and gradient.allclose(response.gradient(1e4), 0.1, 0):
                return True  # a ranking loss, which sees only the differences between samples
            # Soft targets are probabilities to fit, unless mixup has made them.
            is_decided = response.at_logit(-1.5) * response.at_logit(1.5).sign() >= 0
            return is_sigmoid_loss(response) and (response.labels is not None or bool(is_decided.all()))
        classes, breadth, _ = (each[:, 0] for each in _pull(gradient))
        is_labelled = torch.zeros_like(breadth).bool() if response.labels is None else classes == response.labels
        is_judged = breadth > 0 if response.labels is None else (breadth > 0) & (response.labels >= 0)
        if is_mostly(is_labelled & (breadth == 1), is_judged):  # with a margin or a penalty on the logits, too
            return bool(_sums_to_zero(gradient)) or is_sigmoid_loss(response)
        # The step may mix or renumber the labels, but it asks for few classes at a time, and for one of them most.
        is_tied = gradient[:, 0].topk(2, largest=False).values.diff()[:, 0] == 0
        is_plausible = (is_labelled | (breadth <= 2)) & ~is_tied
        return is_softmax_loss(response) and is_mostly(is_plausible, breadth > 0, 0.5)

    @override
    def read(self, response: Response) -> tuple[Tensor, Tensor]:
        gradient, counts = response.gradient(0), self.counts
        classes, breadth, strength = _pull(gradient)
        counts["sigmoid"] += (~_sums_to_zero(gradient)).long()
        if not response.is_pooled:
            return classes, strength
        is_changed = breadth > 1
        if response.labels is not None:
            labels = response.labels[:, None]
            is_changed |= (classes != labels) & (labels.max() <= self.classes)  # or else they are no labels
            # Where the loss follows the labels, a negative one marks a sample that it labels by the random head.
            counts["followed"] += (2 * (classes == labels).long() - 1).where(labels >= 0, 0).sum()
            counts["zeros"] += (labels == 0).sum() + (self.classes > 2)  # two classes may be numbered -1 and 1
            strength = strength.masked_fill((labels < 0) & (counts["followed"] > 0) & (counts["zeros"] > 0), 0)
        counts["mixed"] += (is_changed & (strength > 0)).sum()
        is_counted = strength[:256] > 0
        are_paired = (is_counted & is_counted.T).triu(1)
        counts["pairs"] += are_paired.sum()
        counts["pairs of one class"] += (are_paired & (classes[:256] == classes[:256].T)).sum()
        return classes, strength

    @override
    def solve(self, conditions: Conditions) -> Solution:
        model = self._model = Discriminant(self.summaries[0], self.options.priors, self.weighs_rows)
        present = model.counts > 0
        if not present.any():
            raise HeadInitError("No row is left to solve the head from: every label is ignored.")
        by_chance = float((model.counts / model.counts.sum()).square().sum())
        is_sorted = self.counts["pairs of one class"] > self.counts["pairs"] * (1 + by_chance) / 2
        if conditions.batch_statistics and is_sorted:
            raise HeadInitError(
                "The batches come sorted by class, so BatchNorm would subtract each class's mean. Shuffle them, or "
                'pass norm_stats="running".'
            )

        head, ridge, held_out = self._fit(model)
        rows = held_out or model.sample._replace(features=head.logits(model.sample.features))
        loss = CrossEntropy(rows.targets, model.log_priors, rows.weights if self.weighs_rows else None)
        scale, _, least = calibrate(rows.features, loss)
        if conditions.calibration in ("auto", "predictive"):
            head = head.centred().scaled(scale)
        else:
            scale = torch.ones_like(scale)
        head, logits = head.scaled(1, model.log_priors), scale * rows.features + model.log_priors
        # The priors are softened too. At full strength they would outweigh the features and change the predictions.
        softening = self._softening(logits, rows.targets, conditions) if conditions.calibration == "auto" else 1.0
        head, factor = self._for_the_layer(head.scaled(softening), model, conditions)

        descent = (model.shares[:, None] * (model.means - model.centre))[model.numbers].cpu()
        # The loss's values leave out the labels' own log priors, which are the whole loss at a scale of zero.
        weights = rows.weights if self.weighs_rows else torch.ones_like(rows.weights)
        constant = -(weights @ model.log_priors.log_softmax(0)[rows.targets]) / weights.sum()
        gain = loss.expand(rows.features, 0 * scale, scale).value - least
        figures = scale * softening * factor, self._score(logits, rows), gain / constant.clamp(min=1e-12)
        scale_used, score, skill = torch.stack(figures).tolist()
        mixed = (
            f"The loss mixed or changed the labels of {self.counts['mixed']:,} rows, as mixup does; each was counted "
            "under the class that the loss weights most."
        )
        return Solution(
            head=head.to("cpu"),
            ridge=ridge,
            scale=scale_used,
            score=score if held_out else None,
            skill=skill if held_out else 0.0,
            rows=int(model.counts.sum()),
            classes=self.classes,
            absent_classes=tuple((~present).nonzero().flatten().tolist()),
            present=present if self.is_softmax else present[1:],
            descent=descent if self.is_softmax else descent.diff(dim=0),
            centre=model.centre.cpu(),
            obstacle="The data has only one class, so there is nothing to tell apart." if present.sum() == 1 else None,
            notes=(mixed,) if self.counts["mixed"] else (),
        )

    @override
    def extend(self, solution: Solution, old: LinearHead, learned: Tensor) -> LinearHead | None:
        if self.head.row_norm:
            return None
        return with_added_classes(old, learned, self._model, solution.ridge, self.head.bias is not None)

    def _fit(self, model: Discriminant) -> Fit:
        fit = model.fit(self.options.ridge, self._held_out)
        if self.options.solver != "logistic" or fit.held_out is None or not (model.means - model.centre).any():
            return fit
        scale = calibrate(fit.held_out.features, CrossEntropy(fit.held_out.targets, model.log_priors)).scale
        head, held_out = refine(fit.head.centred().scaled(scale), model.sample, model.total_covariance())
        return Fit(head, fit.ridge, held_out)

    def _softening(self, logits: Tensor, labels: Tensor, conditions: Conditions) -> Tensor | float:
        if self.head.row_norm:  # a cosine head is as sharp as its own scale lets it be
            return 1.0
        loss = CrossEntropy(labels, torch.zeros_like(logits[0]), smoothing=_TRAINING_SMOOTHING)
        share = _SOFTENING_UNDER_BATCH_STATISTICS if conditions.batch_statistics else _SOFTENING
        return share * calibrate(logits, loss).scale

    def _score(self, logits: Tensor, rows: Rows) -> Tensor:
        return (logits.argmax(1) == rows.targets).double().mean()

    def _for_the_layer(self, head: LinearHead, model: Discriminant, conditions: Conditions) -> tuple[LinearHead, float]:
        """Fit the present classes' `head` to the layer and its loss, and return the factor that this applied too."""
        # An absent class starts just under the average one: never predicted, yet near enough to be learned.
        average = LinearHead(head.weight.mean(0), head.bias.mean() - math.log(2))
        head, factor = head.at(model.numbers).where(send(model.counts > 0, head.bias.device), average), 1.0
        if self.head.bias is None:
            head = absorb_bias(head.centred(), model.centre, model.total_covariance())
        if conditions.reference is not None:
            head, factor = match_reference(head, conditions.reference.to(head.bias.device))
        elif conditions.calibration != "none":
            if self.counts["sigmoid"] and self.is_softmax and self.head.bias is not None:
                # Where the exponentials sum to 1, the sigmoids are near the softmax.
                head = head.scaled(1, -head.logits(model.sample.features).logsumexp(1).mean())
            factor = 1 / max(1.0, self.wiring.gain)
            head = head.scaled(factor)
        if self.head.row_norm and self.is_softmax:
            moment = model.total_covariance() + model.centre.outer(model.centre)
            head, shortening = with_equal_norms(head, self.head.row_norm, moment)
            factor *= shortening
        return head if self.is_softmax else LinearHead(*(part.diff(dim=0) for part in head)), factor


def is_softmax_loss(response: Response) -> bool:
    """Return whether the loss sees only the differences between the outputs."""
    gradient = response.gradient(0)
    change = (response.at_logit(1) - gradient).abs().sum() + gradient.sum(2).abs().sum()
    return bool(change < 0.05 * gradient.abs().sum())


def has_softmax_on_part(response: Response) -> bool:
    """Return whether a softmax takes the first or the last outputs, and the loss uses the others too.

    Raising one logit changes the gradient of all outputs in its softmax, keeps their sum at zero, and spares the rest.
    """
    if response.shape[2] < 3:
        return False
    before, findings = response.gradient(0), []
    is_used = before.ne(0).any(2)
    for end in (0, response.shape[2] - 1):
        after = response.gradient((torch.arange(response.shape[2], device=before.device) == end) / response.wiring.gain)
        has_moved = after != before
        inside = has_moved.flatten(0, 1).any(0)
        is_softmax = (inside.sum() > 1) & _sums_to_zero(after * inside) & (has_moved.eq(inside).all(2) == is_used).all()
        findings.append(is_softmax & (before * ~inside).any())
    return bool(torch.stack(findings).any())


def _sums_to_zero(gradient: Tensor) -> Tensor:
    """Return whether `gradient` [B, P, K] is about zero when summed over the classes, as a softmax's is."""
    return gradient.sum(2).abs().sum() <= 0.1 * gradient.abs().sum()


def _pull(gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Read the `gradient` [B, P, K] at logits of zero, which for any loss is negative at the classes that it asks for.

    Return the class that it asks for most, how many it asks for, and a multiple of the row's weight in the loss.
    """
    pull = torch.cat([gradient, -gradient], 2) if gradient.shape[2] == 1 else -gradient
    return pull.argmax(2), (pull > 0).sum(2), pull.clamp(min=0).sum(2)
