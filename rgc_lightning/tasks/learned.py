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


def learned_outputs(head: Head, old: LinearHead, solution: Solution, is_softmax: bool) -> Tensor:
    """Return whether each output [K] of `head`, whose linear part is `old`, holds something that it has learned."""
    if isinstance(head.layer, GatedSoftmax):  # its linear part starts at zero, and its gates do most of the work
        return old.weight.any().expand(head.num_outputs)
    present = solution.present
    departures = departures_from_fresh(old, head.bias is not None)
    # A head that has grown ends in fresh rows, which the others clearly differ from.
    is_added = (departures == 0).flip(0).cumprod(0).flip(0).bool()
    has_moved = not is_added.all() and bool(departures[~is_added].median() >= _CLEAR_DEPARTURE)
    is_added &= has_moved or not (is_softmax or is_added.all())  # other outputs do not depend on each other

    def is_aligned(rows: Tensor) -> bool:
        is_centred = is_softmax and int(rows.sum()) > 1
        weight, *directions = (
            (each[rows] - is_centred * each[rows].mean(0)).flatten()
            for each in (old.weight, solution.descent, solution.head.weight)
        )
        cosine = max(0.0, *(float(F.cosine_similarity(weight, each, 0, 1e-30)) for each in directions))
        freedom, has_left = len(weight) - is_centred * head.num_features - 1, bool(departures[rows].any())
        is_bias_out = old.bias[rows].abs().max() * head.num_features**0.5 > 1.01
        luck = _LUCK_IF_MUCH_AT_STAKE if not present.all() else _LUCK_IF_MOVED if is_bias_out else _LUCK
        luck = luck if has_moved and has_left else _LUCK
        return freedom / 2 * math.log(max(1 - cosine**2, 1e-12)) < math.log(luck) or (has_left and cosine > _CLOSE)

    learned = torch.zeros_like(is_added)
    for rows in (~is_added, is_added):
        if (rows & present).any() and is_aligned(rows & present):
            learned |= rows
    if has_moved:  # the data cannot speak for outputs that it lacks, nor for a softmax's only class
        learned |= ~is_added & (~present | (is_softmax and (~is_added & present).sum() < 2))
    return learned


def departures_from_fresh(head: LinearHead, has_bias: bool) -> Tensor:
    """Return for each output [K] how far it is from a new layer's, roughly in standard errors; zero if it could be one.

    A new layer has torch's uniform weights and bias, or weights of another usual variance, or a constant bias, as in
    timm, torchvision and transformers.
    """
    (outputs, width), departures = head.weight.shape, departures_from_default(head)
    # Xavier's, Kaiming's, LeCun's or orthogonal, and the usual standard deviations.
    variances = 2 / (width + outputs), 2 / width, 2 / outputs, 1 / width, 1, 0.02**2, 0.01**2, 0.001**2, 0
    found, noise = float(head.weight.square().mean()), _CLEAR_DEPARTURE * (2 / (outputs * width)) ** 0.5
    is_like_last = head.bias == head.bias[-1]
    is_constant = ((head.bias == 0) | (is_like_last & (is_like_last.sum() > 1))) & has_bias
    if is_constant.any():
        return departures.clamp(min=_CLEAR_DEPARTURE).where(~is_constant, 0)
    is_small_bias = head.bias.abs().max() * width**0.5 <= 1.01
    is_usual = any(abs(found - each) <= min(0.5, noise) * each for each in variances) and is_small_bias
    return departures * (not (is_usual and departures.all()))


def departures_from_default(head: LinearHead) -> Tensor:
    """Like `departures_from_fresh`, but from torch's own uniform initialisation alone."""
    width = head.weight.shape[1]
    weight, bias = head.weight * width**0.5, head.bias * width**0.5
    outside, spreads = (weight.abs() > 1.01).sum(1) + (bias.abs() > 1.01), weight.square().mean(1)
    misfit = (3 * spreads - 1).abs() * (width / 0.8) ** 0.5
    return torch.maximum(outside, misfit.where(misfit > _CLEAR_DEPARTURE, 0))
