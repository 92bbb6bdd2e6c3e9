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

_LUCK = 1e-5  # bounds the chance that a fresh head is taken for a trained one; the true chance is about a tenth of it
_CLOSE = 0.85  # a cosine that suffices in a head too small for that, once it has left its initial range
_CLEAR_DEPARTURE = 8


def learned_outputs(head: Head, old: LinearHead, solution: Solution, is_softmax: bool) -> Tensor:
    """Return whether each output [K] of `head`, whose linear part is `old`, holds something that it has learned."""
    if isinstance(head.layer, GatedSoftmax):  # its linear part starts at zero, and its gates do most of the work
        return old.weight.any().expand(head.num_outputs)
    departures, present = departures_from_fresh(old, head.bias is not None), solution.present
    is_fresh = departures == 0
    # A head that has grown ends in fresh rows, which the others clearly differ from.
    is_added = is_fresh.flip(0).cumprod(0).flip(0).bool()
    if is_added.all() or departures[~is_added].median() < _CLEAR_DEPARTURE:
        is_added = torch.zeros_like(is_added)

    def is_aligned(rows: Tensor) -> bool:
        is_centred = is_softmax and int(rows.sum()) > 1
        weight, *directions = (
            each[rows] - is_centred * each[rows].mean(0)
            for each in (old.weight, solution.descent, solution.head.weight)
        )
        cosine = max(
            0.0, *(float(F.cosine_similarity(weight.flatten(), each.flatten(), 0, 1e-30)) for each in directions)
        )
        freedom = weight.numel() - is_centred * weight.shape[1] - 1
        is_significant = freedom / 2 * math.log(max(1 - cosine**2, 1e-12)) < math.log(_LUCK)
        return is_significant or (cosine > _CLOSE and not is_fresh[rows].all())

    learned = torch.zeros_like(is_added)
    for rows in (~is_added, is_added):
        if (rows & present).any() and is_aligned(rows & present):
            learned |= rows
    # The data cannot speak for the outputs that it lacks, so those are kept unless they look fresh.
    if departures[~is_added].median() >= _CLEAR_DEPARTURE:
        is_untestable = is_added.any() and (~is_added & present).sum() < 2
        learned |= ~is_added & (~present | is_untestable)
    return learned


def departures_from_fresh(head: LinearHead, has_bias: bool) -> Tensor:
    """Return for each output [K] how far it is from a new layer's, roughly in standard errors; zero if it could be one.

    A new layer has torch's uniform weights and bias, or a constant bias, as in timm, torchvision and transformers.
    """
    width = head.weight.shape[1]
    weight, bias = head.weight * width**0.5, head.bias * width**0.5
    outside = (weight.abs() > 1.01).sum(1) + (bias.abs() > 1.01)
    misfit = (3 * weight.square().mean(1) - 1).abs() * (width / 0.8) ** 0.5
    departures = torch.maximum(outside, misfit.where(misfit > 6, 0))
    if has_bias:
        is_constant = (head.bias == 0) | ((head.bias == head.bias[-1]) & ((head.bias == head.bias[-1]).sum() > 1))
        return departures.clamp(min=_CLEAR_DEPARTURE * bool(is_constant.any())).where(~is_constant, 0)
    # Without a bias to go by, any spread that all rows share may be an initialiser's.
    spreads = weight.square().mean(1).clamp(min=1e-30).log()
    return departures * bool((spreads - spreads.mean()).abs().max() > 6 * (2 / width) ** 0.5)
