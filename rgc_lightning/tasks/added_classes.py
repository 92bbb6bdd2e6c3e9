"""Start the new classes of a trained softmax head, and leave the old ones as they are."""

from torch import Tensor

from rgc_lightning.gaussian import LinearHead
from rgc_lightning.gaussian.discriminant import Discriminant, absorb_bias, solve

_ERROR_RATE = 0.05  # of the new classes' rows that may go to old classes, and the reverse


def with_added_classes(old: LinearHead, learned: Tensor, model: Discriminant, ridge: float, bias: bool) -> LinearHead:
    """Return `old` with its classes that are not `learned` [K] taken from `model`.

    The new weight vectors are the Gaussian classifier's, at the length of the old ones. One shift of their biases
    then lets the new classes win on nearly all of their own rows, and on few of any old classes' rows in the data.
    """
    present, numbers = model.counts > 0, model.numbers.cpu()
    features, labels = model.sample.features.cpu(), model.sample.targets.cpu()
    means, covariance, is_new = model.means.cpu(), model.covariance.cpu(), ~learned[present]
    origin = means[~is_new].mean(0) if (~is_new).any() else 0 * means[0]
    # The margins below are measured on the rows that were fitted, which a small ridge would flatter.
    new = solve(means[is_new] - origin, covariance, max(ridge, model.typical_variance()))
    new = LinearHead(new.weight, new.bias - new.weight @ origin)

    kept = LinearHead(old.weight[learned], old.bias[learned])
    average = LinearHead(kept.weight.mean(0), kept.bias.mean())
    length = (kept.centred() if learned.sum() > 1 else kept).weight.norm(dim=1).mean()
    new = new.scaled(length / new.weight.norm(dim=1).mean().clamp(min=1e-30), average.bias)
    new = LinearHead(new.weight + average.weight, new.bias)

    margins = new.logits(features).amax(1) - kept.logits(features).amax(1)
    sides = (margins[is_new[labels]], _ERROR_RATE), (margins[~is_new[labels]], 1 - _ERROR_RATE)
    thresholds = [side.quantile(share) for side, share in sides if len(side)]
    new = new.scaled(1, -sum(thresholds) / len(thresholds))
    if not bias:
        new = absorb_bias(new, model.centre.cpu(), model.total_covariance().cpu())

    places = (is_new.cumsum(0) - 1).clamp(min=0)[numbers]
    absent = average._replace(bias=average.bias - float(bias))  # never above the best old class
    return old.where(learned, LinearHead(*(part[places] for part in new)).where(present, absent))
