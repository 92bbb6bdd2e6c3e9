"""Heads that normalise their weights or their features: weight norm and cosine classifiers."""

from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from rgc_lightning.capture.layers import Head, weight_of
from rgc_lightning.capture.trace import Call
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import LinearHead


class WeightNormHead(Head):
    """A layer under either form of torch's `weight_norm`. A frozen magnitude, as in DINO, stays as it is."""

    def __init__(self, name: str, layer: nn.Module) -> None:
        super().__init__(name, layer)
        self._magnitude, self._direction = _weight_norm_parts(layer)
        if not self._magnitude.requires_grad and self._direction.requires_grad:
            self.row_norm = float(self._magnitude.mean())

    @override
    def _weight_values(self, weight: Tensor) -> dict[Tensor, Tensor]:
        norms = weight.norm(dim=1, keepdim=True)
        values = {self._direction: weight.where(norms > 0, 1).reshape(self._direction.shape)}
        return values if self.row_norm else values | {self._magnitude: norms.reshape(self._magnitude.shape)}


class CustomHead(Head):
    """A layer with its own `forward` around one matrix, which may be `transposed` to [D, K].

    With a `cosine_scale` it gives that times the cosine of the features and each weight vector. It may move one
    output of each sample, as ArcFace's margin does.
    """

    def __init__(self, name: str, layer: nn.Module, transposed: bool, cosine_scale: float | None) -> None:
        self._transposed, self._matrix = transposed, weight_of(layer)
        super().__init__(name, layer)
        if cosine_scale:
            self.row_norm, self.bias = cosine_scale, None

    @property
    @override
    def weight(self) -> Tensor:
        assert self._matrix is not None
        return self._matrix.T if self._transposed else self._matrix

    @override
    def features(self, inputs: Tensor) -> Tensor:
        return F.normalize(inputs.float(), dim=-1) if self.row_norm else inputs

    @override
    def disagreement(self, head: LinearHead, inputs: Tensor, outputs: Tensor) -> Tensor:
        return (super().disagreement(head, inputs, outputs) - (1 if self.row_norm else 0)).clamp(min=0)

    @override
    def _weight_values(self, weight: Tensor) -> dict[Tensor, Tensor]:
        assert self._matrix is not None
        if self.row_norm:  # the length changes no output, but sets how fast training turns the vectors
            weight = weight / self.row_norm * float(self.weight.detach().norm(dim=1).mean())
        return {self._matrix: weight.T if self._transposed else weight}


def normalized_form(name: str, layer: Any, call: Call) -> tuple[type[Head], tuple[Any, ...]]:
    """Return the class of head for a `layer` that is not plain, and its further arguments, from one of its calls."""
    weight: Any = weight_of(layer)
    if not isinstance(weight, nn.Parameter):
        if len(parts := _weight_norm_parts(layer)) == 2 and parts[0].numel() == len(parts[0]) == len(weight):
            return WeightNormHead, ()
        raise HeadInitError(
            f"The head `{name}` is parametrized (spectral norm, pruning or the like), so a written weight would have "
            "no effect. Call `init_head` before adding the parametrization."
        )
    inputs, outputs = call.inputs, call.outputs.detach().flatten()
    transposed = weight.shape[1] != inputs.shape[-1]
    weight = (weight.T if transposed else weight).detach().float()
    cosines = F.linear(F.normalize(inputs.float(), dim=-1), F.normalize(weight)).flatten()
    scale = (outputs / cosines).nanmedian()
    agree = (outputs - scale * cosines).abs() < 0.02 * scale * (cosines.abs() + cosines.std())
    is_cosine = agree.float().mean() >= 0.95 - 1 / len(weight)
    # After a LayerNorm all features are of one length, and a plain layer's outputs are nearly cosines too.
    products = F.linear(inputs.float(), weight).flatten()
    is_cosine &= (outputs - scale * cosines).abs().median() <= (outputs - products).abs().median()
    return CustomHead, (transposed, float(scale) if is_cosine else None)


def _weight_norm_parts(layer: Any) -> tuple[Any, ...]:
    """Return the magnitude and the direction, or nothing if `layer` has no weight norm."""
    if hasattr(layer, "weight_g"):
        return layer.weight_g, layer.weight_v
    steps: Any = layer.parametrizations.weight if parametrize.is_parametrized(layer, "weight") else ()
    return (steps.original0, steps.original1) if [type(step).__name__ for step in steps] == ["_WeightNorm"] else ()


def with_equal_norms(head: LinearHead, norm: float, second_moment: Tensor) -> tuple[LinearHead, float]:
    """Return nearly the softmax classifier `head`, with weight vectors of length `norm`.

    Each is lengthened along the direction in which the features, with this `second_moment`, are smallest. Vectors that
    are too long are first scaled down together, by the factor that is returned.
    """
    spare = torch.linalg.eigh(second_moment).eigenvectors[:, 0]
    weight = head.centred().weight
    factor = min(1.0, 0.9 * norm / max(float(weight.norm(dim=1).max()), 1e-30))
    weight = factor * weight
    along = weight @ spare
    padding = (norm**2 - weight.square().sum(1) + along.square()).sqrt() - along
    return LinearHead(weight + padding[:, None] * spare, factor * head.bias), factor
