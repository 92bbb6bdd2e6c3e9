"""Tell a trained head from a fresh one. A Trainer cannot: to it, a loaded checkpoint looks like a new run.

A fresh head's weights are independent of the data, so their cosine with any direction that the data gives is that of
two random vectors. Its loss is no such evidence: on two well-separated classes a random head is often right by luck.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rgc_lightning.capture.layers import Head
from rgc_lightning.gaussian import LinearHead
from rgc_lightning.layers.gated_softmax import GatedSoftmax
from rgc_lightning.tasks.task import Solution

# Bounds on the chance that a head which is independent of the data is taken for a trained one. The true chance is
# about a tenth of the bound. The second is for weights and biases that no usual initialiser draws, and the
# third for such weights if the data lacks some classes, which new weights for the others could harm.
_LUCK, _LUCK_IF_MOVED, _LUCK_IF_MUCH_AT_STAKE = 1e-5, 1e-2, 0.3
_CLOSE = 0.85  # a cosine that suffices in a head too small for those bounds, once it has left its initial range
_CLEAR_DEPARTURE = 6
_MOST_COMPARED = 64  # weight vectors


def learned_outputs(head: Head, old: LinearHead, solution: Solution, is_softmax: bool) -> Tensor:
    """Return whether each output [K] of `head`, whose linear part is `old`, holds something that it has learned."""
    if isinstance(head.layer, GatedSoftmax):  # its linear part starts at zero, and its gates do most of the work
        return old.weight.any().expand(head.num_outputs)
    present, is_structured = solution.present, not are_independent(old.weight)
    departures = departures_from_fresh(old, head.bias is not None)
    # With evidence on most outputs, the data can judge a head whose weights are drawn at any scale.
    count = int(present.sum())
    is_well_covered = 2 * count > len(present) and (count - is_softmax) * head.num_features >= 64
    if is_well_covered and not is_structured and _is_small(old).all() and departures.all():
        departures = torch.zeros_like(departures)
    # A head that has grown ends in fresh rows, which the others clearly differ from.
    is_added = _last_run(departures == 0)
    has_moved = not is_added.all() and bool(departures[~is_added].median() >= _CLEAR_DEPARTURE)
    is_added &= has_moved or not (is_softmax or is_added.all())  # other outputs do not depend on each other
    is_unrelated = _are_unrelated(old, solution) & is_softmax

    def is_aligned(rows: Tensor) -> bool:
        is_centred = is_softmax and int(rows.sum()) > 1
        weight, *directions = (
            (each[rows] - is_centred * each[rows].mean(0)).flatten()
            for each in (old.weight, solution.descent, solution.head.weight)
        )
        cosine = max(0.0, *(float(F.cosine_similarity(weight, each, 0, 1e-30)) for each in directions))
        freedom, has_left = len(weight) - is_centred * head.num_features - 1, bool(departures[rows].any())
        is_bias_out = not _is_small(old)[rows].all()
        luck = _LUCK_IF_MUCH_AT_STAKE if not present.all() else _LUCK_IF_MOVED if is_bias_out else _LUCK
        luck = luck if has_moved and has_left else _LUCK
        return freedom / 2 * math.log(max(1 - cosine**2, 1e-12)) < math.log(luck) or (has_left and cosine > _CLOSE)

    learned = torch.zeros_like(is_added)
    for rows in (~is_added & ~is_unrelated, is_added):
        known = rows & present
        if known.any() and (is_aligned(known) or (not is_softmax and _predicts_the_mean(old, solution, known))):
            learned |= rows
    if has_moved or is_structured:  # the data cannot speak for outputs that it lacks, nor for a softmax's only class
        learned |= ~is_added & (~present | (is_softmax and (~is_added & present).sum() < 2))
    return learned


def _are_unrelated(old: LinearHead, solution: Solution) -> Tensor:
    """Return which outputs [K] have a usual initialiser's variance, and no tie to data that the others clearly have."""
    (outputs, width), present = old.weight.shape, solution.present
    cosines = [F.cosine_similarity(old.weight, each, 1, 1e-30) for each in (solution.descent, solution.head.weight)]
    errors = torch.maximum(*cosines) * width**0.5  # in standard errors
    is_usual = _is_usual(old.weight.square().mean(1), width, outputs, width) & _is_small(old)
    found = _last_run(present & is_usual & (errors < _CLEAR_DEPARTURE / 2))
    others = errors[present & ~found]
    is_clear = others.median() > 5 if len(others) else 1 < present.sum() < outputs
    # A class that is merely hard has some tie. So has a rare one, which training pushes against the mean features.
    centre = torch.ones(width, device="cpu") if solution.centre is None else solution.centre
    pushes = F.cosine_similarity(old.weight, centre[None], 1, 1e-30).abs() * width**0.5
    return found & bool(is_clear and errors[found].mean() < 1.5 and pushes[found].mean() < 1.75)


def _predicts_the_mean(old: LinearHead, solution: Solution, rows: Tensor) -> bool:
    """Return whether the weights of `rows` bring their outputs to the targets' level, further than luck could."""
    if (centre := solution.centre) is None:
        return False
    found, wanted = (old.weight @ centre)[rows], (solution.head.logits(centre) - old.bias)[rows]
    by_luck = old.weight[rows].norm() * centre.norm() / (len(centre) * len(found)) ** 0.5
    return bool((found - wanted).norm() < 0.5 * wanted.norm() and found @ wanted > 4.5 * by_luck * wanted.norm())


def departures_from_fresh(head: LinearHead, has_bias: bool) -> Tensor:
    """Return for each output [K] how far it is from a new layer's, roughly in standard errors; zero if it could be one.

    A new layer has torch's uniform weights and bias, or weights of another usual variance, or a constant bias, as in
    timm, torchvision and transformers.
    """
    (outputs, width), departures = head.weight.shape, departures_from_default(head)
    is_like_last = head.bias == head.bias[-1]
    is_constant = ((head.bias == 0) | (is_like_last & (is_like_last.sum() > 1))) & has_bias
    if is_constant.any():
        return departures.clamp(min=_CLEAR_DEPARTURE).where(~is_constant, 0)
    is_usual = _is_usual(head.weight.square().mean(), outputs * width, outputs, width) and _is_small(head).all()
    return departures * (not (is_usual and departures.all() and are_independent(head.weight)))


def departures_from_default(head: LinearHead) -> Tensor:
    """Like `departures_from_fresh`, but from torch's own uniform initialisation alone."""
    width = head.weight.shape[1]
    weight, bias = head.weight * width**0.5, head.bias * width**0.5
    outside, spreads = (weight.abs() > 1.01).sum(1) + (bias.abs() > 1.01), weight.square().mean(1)
    misfit = (3 * spreads - 1).abs() * (width / 0.8) ** 0.5
    return torch.maximum(outside, misfit.where(misfit > _CLEAR_DEPARTURE, 0))


def _is_usual(variances: Tensor, count: int, outputs: int, width: int) -> Tensor:
    """Return whether each of `variances`, of `count` weights, is that of a usual initialiser."""
    # Xavier's, Kaiming's, LeCun's or orthogonal, and the usual standard deviations.
    usual = variances.new_tensor([2 / (width + outputs), 2 / width, 2 / outputs, 1 / width, 1, 4e-4, 1e-4, 1e-6, 0])
    return ((variances[..., None] - usual).abs() <= min(0.5, _CLEAR_DEPARTURE * (2 / count) ** 0.5) * usual).any(-1)


def _is_small(head: LinearHead) -> Tensor:
    """Return whether each bias [K] is within torch's initial range."""
    return head.bias.abs() * head.weight.shape[1] ** 0.5 <= 1.01


def are_independent(weight: Tensor) -> bool:
    """Return whether `weight` could be drawn from one distribution: its rows are uncorrelated, and equally long."""
    rows = weight - weight.mean()
    rows = (rows if len(rows) <= rows.shape[1] else rows.T)[:_MOST_COMPARED]
    gram, pairs = rows @ rows.T, len(rows) * (len(rows) + 1) / 2
    if gram.trace() <= 1e-12 * weight.square().sum():
        return True
    # Over its degrees of freedom this is about chi-squared, whose cube root is about normal.
    misfit = (gram / gram.diagonal().mean() - torch.eye(len(rows), device="cpu")).square().sum()
    misfit *= rows.shape[1] / 2 / pairs
    return bool(misfit ** (1 / 3) < 1 + _CLEAR_DEPARTURE * (2 / (9 * pairs)) ** 0.5)


def _last_run(flags: Tensor) -> Tensor:
    return flags.flip(0).cumprod(0).flip(0).bool()
