"""Logistic regression, started from the Gaussian classifier and preconditioned by its covariance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.gaussian.discriminant import LinearHead
from rgc_lightning.gaussian.summary import Rows, places_in_class
from rgc_lightning.gaussian.tuning import brier_scores

_PENALTIES = (3, 1, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)  # on the summed loss, times the total variance
_FOLDS = 5
_TRIAL_ITERATIONS, _FINAL_ITERATIONS = 12, 40


def refine(start: LinearHead, rows: Rows, covariance: Tensor) -> tuple[LinearHead, Rows]:
    """Return the L2-penalised logistic head for `rows`, without class priors, and its logits on held-out rows.

    `start` is a calibrated head without priors, and `covariance` [D, D] that of all rows. A fifth of each class chooses
    the penalty, each trial starting from the last; then all rows are fitted. The strongest penalty goes first, because
    it erases what `start` knows of the held-out rows.
    """
    centre = rows.features.mean(0)
    variances, axes = torch.linalg.eigh(covariance)
    variances = variances.clamp(min=0).float()
    rows = rows._replace(features=((rows.features - centre) @ axes).float())
    held_out = places_in_class(rows.targets) % _FOLDS == 1
    fitting, unseen = rows.at(~held_out), rows.at(held_out)
    head = LinearHead((start.weight @ axes).float(), start.logits(centre).float()).scaled(0.1)
    offsets = rows.targets.bincount(minlength=len(head.bias)).float().clamp(min=0.5).log()

    tried: list[tuple[float, float, LinearHead]] = []
    for factor in _PENALTIES:
        penalty = factor * float(variances.sum())
        head = _descend(head, fitting, offsets, penalty, variances, _TRIAL_ITERATIONS)
        score = float(brier_scores(head.logits(unseen.features), unseen.targets, offsets).mean())
        tried.append((score, penalty, head))
    _, penalty, head = min(tried, key=lambda attempt: attempt[0])
    logits = head.logits(unseen.features).double()
    head = _descend(head, rows, offsets, penalty, variances, _FINAL_ITERATIONS)
    weight = head.weight.double() @ axes.T
    return LinearHead(weight, head.bias.double() - weight @ centre), unseen._replace(features=logits)


def _descend(
    start: LinearHead, rows: Rows, offsets: Tensor, penalty: float, variances: Tensor, iterations: int
) -> LinearHead:
    """Run L-BFGS from `start` on rows given along the covariance's axes, in which the Hessian is nearly diagonal."""
    decay = penalty / len(rows.targets)
    curvature = 0.3 / len(start.bias)  # a typical p (1 - p), which relates the Hessian to the covariance
    stretch = (curvature * variances + decay).rsqrt()
    weight, bias = (start.weight / stretch).requires_grad_(), (start.bias * curvature**0.5).requires_grad_()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=iterations, history_size=8, line_search_fn="strong_wolfe")

    def current() -> LinearHead:
        return LinearHead(weight * stretch, bias / curvature**0.5)

    def closure() -> Tensor:
        optimizer.zero_grad()
        head = current()
        penalty = decay / 2 * head.weight.square().sum()
        loss = F.cross_entropy(head.logits(rows.features) + offsets, rows.targets) + penalty
        loss.backward()
        return loss.detach()

    with torch.autocast(weight.device.type, enabled=False):
        optimizer.step(closure)
    return LinearHead(*(part.detach() for part in current()))
