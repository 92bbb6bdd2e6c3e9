"""Start the new classes of a trained softmax head, and leave the old ones as they are."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.gaussian import LinearHead
from rgc_lightning.gaussian.discriminant import Discriminant, absorb_bias, held_out_logits, solve, whitening

_ERROR_RATE = 0.05  # of the new classes' rows that may go to old classes, and the reverse
# Without the old classes' rows, their loss cannot be measured, and the covariance is that of other classes. On real
# features, these cost the old classes about as much accuracy as the new ones.
_MOST_ERRORS_WITHOUT_OLD, _RIDGE_WITHOUT_OLD = 0.2, 10


def with_added_classes(old: LinearHead, learned: Tensor, model: Discriminant, ridge: float, bias: bool) -> LinearHead:
    """Return `old` with its classes that are not `learned` [K] taken from `model`.

    The new weight vectors are the Gaussian classifier's, at the length of the old ones. One shift of their biases
    then lets the new classes win on most of their own held-out rows, and on few of any old classes' rows in the data.
    """
    present, numbers = model.counts > 0, model.numbers.cpu()
    features, labels = model.sample.features.cpu(), model.sample.targets.cpu()
    means, covariance, is_new = model.means.cpu(), model.covariance.cpu(), ~learned[present]
    # The new classes are told from the old ones' centre. The more there are, the better their own stands in for it.
    if (~is_new).any():
        origin, least_ridge = means[~is_new].mean(0), 1
    else:
        origin, least_ridge = means.mean(0) * (len(means) - 1) / (len(means) + 1), _RIDGE_WITHOUT_OLD
    ridge = max(ridge, least_ridge * model.typical_variance())
    new = solve(means[is_new] - origin, covariance, ridge)
    new = LinearHead(new.weight, new.bias - new.weight @ origin)

    # The origin is one more class, without rows, which fixes the shift that leave-one-out logits leave open.
    residuals, offsets = whitening(covariance, features - means[labels], means - origin, many=False)(ridge)
    counts = F.pad(model.counts[present], (0, 1))
    logits = held_out_logits(residuals[:, None], labels[:, None], F.pad(offsets, (0, 0, 0, 1)), counts)

    kept = old.at(learned)
    average = LinearHead(kept.weight.mean(0), kept.bias.mean())
    length = (kept.centred() if learned.sum() > 1 else kept).weight.norm(dim=1).mean()
    factor = length / new.weight.norm(dim=1).mean().clamp(min=1e-30)
    margins = factor * (logits[:, :-1] - logits[:, -1:]) - kept.centred().logits(features).amax(1, keepdim=True)
    threshold = _threshold(margins, labels, is_new)
    new = LinearHead(factor * new.weight + average.weight, factor * new.bias + average.bias - threshold)
    if not bias:
        new = absorb_bias(new, model.centre.cpu(), model.total_covariance().cpu())

    places = (is_new.cumsum(0) - 1).clamp(min=0)[numbers]
    absent = average._replace(bias=average.bias - float(bias))  # never above the best old class
    return old.where(learned, new.at(places).where(present, absent))


def _threshold(margins: Tensor, labels: Tensor, is_new: Tensor) -> Tensor:
    """Return the margin at which a new class is to win, given each class's `margins` [R, K] over the best old one."""
    best = margins[:, is_new].amax(1)
    sides = (best[is_new[labels]], _ERROR_RATE), (best[~is_new[labels]], 1 - _ERROR_RATE)
    threshold = torch.stack([side.quantile(share) for side, share in sides if len(side)]).mean()
    if not is_new.all():
        return threshold
    highest = best.quantile(_MOST_ERRORS_WITHOUT_OLD)
    if len(is_new) == 1:
        return highest
    # To each new class, the others' rows stand in for the old classes'.
    strangers = margins.scatter(1, labels[:, None], -torch.inf).amax(1)
    return strangers.quantile(1 - _ERROR_RATE).clamp(threshold, highest)
