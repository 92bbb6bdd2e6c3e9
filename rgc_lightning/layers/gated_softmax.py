"""The gated softmax layer (Memisevic, "How to train a mixture of 100.000.000.000.000.000 classifiers", 2010)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class GatedSoftmax(nn.Module):
    """A mixture of 2^K linear classifiers, one for each state of K binary hidden units.

    Class y and hidden state h score `bias[y] + weight[y] x + h (W[y] x + hidden_bias[y])`. The sum of the exponentiated
    scores over all h factorises, so the exact marginal costs one softplus for each class and hidden unit.

    Args:
        in_features: D, the size of an input row.
        num_classes: C, at least 2.
        hidden: K, the number of hidden units.
        factors: None stores W as `filters` [C, K, D]. A number F shares `filters` [F, D] among the classes:
            `W[y, k] = sum_f class_factors[y, f] hidden_factors[k, f] filters[f]`.
    """

    def __init__(self, in_features: int, num_classes: int, hidden: int = 56, factors: int | None = None) -> None:
        super().__init__()
        _check_size("in_features", in_features, minimum=1)
        _check_size("num_classes", num_classes, minimum=2)
        _check_size("hidden", hidden, minimum=1)
        self.in_features = in_features
        self.num_classes = num_classes
        self.hidden = hidden
        self.factors = factors

        self.weight = nn.Parameter(torch.empty(num_classes, in_features))
        self.bias = nn.Parameter(torch.empty(num_classes))
        self.hidden_bias = nn.Parameter(torch.empty(num_classes, hidden))
        if factors is None:
            self.filters = nn.Parameter(torch.empty(num_classes, hidden, in_features))
        else:
            _check_size("factors", factors, minimum=1)
            self.filters = nn.Parameter(torch.empty(factors, in_features))
            self.class_factors = nn.Parameter(torch.empty(num_classes, factors))
            self.hidden_factors = nn.Parameter(torch.empty(hidden, factors))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw the gates at the author's scales, from a CPU `generator` or the global one, and zero the rest."""
        for parameter in (self.weight, self.bias, self.hidden_bias):
            parameter.zero_()
        gates = [self.filters] if self.factors is None else [self.filters, self.class_factors, self.hidden_factors]
        std = 0.01 if self.factors is None else 0.1
        for parameter in gates:
            parameter.copy_(std * torch.randn(parameter.shape, generator=generator, device="cpu"))

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` [N, D] to logits [N, C] whose softmax is p(y | x)."""
        gates = F.softplus(self._responses(features)).sum(dim=-1)
        # The softmax ignores what all classes share. That part grows with K and would use up bf16's few digits.
        gates = gates - gates.mean(dim=-1, keepdim=True)
        return (F.linear(features, self.weight, self.bias) + gates).to(self.weight.dtype)

    def hidden_posterior(self, features: Tensor) -> Tensor:
        """Return p(h_k = 1 | x, y) as [N, C, K]. Its average over the classes, under p(y | x), is p(h_k = 1 | x)."""
        return self._responses(features).sigmoid().to(self.weight.dtype)

    def gate_weights(self) -> Tensor:
        """Return W [C, K, D], multiplied out if the layer is factored."""
        return self.filters if self.factors is None else self._mixing() @ self.filters

    @torch.no_grad()
    def start_from_linear(self, weight: Tensor, bias: Tensor) -> None:
        """Overwrite the parameters so that the logits equal those of the linear head `weight` [C, D], `bias` [C].

        Every class gets the same random gates. They cancel in the logits, but their gradients differ by class and by
        unit. The draw is seeded, so all ranks agree and the global generator is left alone.
        """
        if weight.shape != self.weight.shape or bias.shape != self.bias.shape:
            raise ValueError(
                f"Expected `weight` of shape {list(self.weight.shape)} and `bias` of shape {list(self.bias.shape)}, "
                f"but got {list(weight.shape)} and {list(bias.shape)}."
            )
        weight, bias = weight.clone(), bias.clone()  # they may be this layer's own, which the reset clears
        hidden_bias = self.hidden_bias.mean(0)
        self.reset_parameters(torch.Generator().manual_seed(0))
        self.weight.copy_(weight)
        self.bias.copy_(bias)
        self.hidden_bias.copy_(hidden_bias)
        if self.factors is None:
            self.filters[1:].copy_(self.filters[0])
            return
        # Equal rows of `class_factors` would leave the other two matrices without a gradient. So factors come in
        # twins, which every class splits in its own way around a common sum.
        pairs = self.factors // 2
        first, second = slice(pairs), slice(pairs, 2 * pairs)
        split = self.class_factors[:, first].clone()
        self.class_factors.copy_(self.class_factors[0].clone())
        self.class_factors[:, first].add_(split)
        self.class_factors[:, second].sub_(split)
        self.filters[second].copy_(self.filters[first])
        self.hidden_factors[:, second].copy_(self.hidden_factors[:, first])

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)}" for name in ("in_features", "num_classes", "hidden", "factors")
        )

    def _mixing(self) -> Tensor:
        """Return the weight [C, K, F] of each shared filter in each class's hidden units."""
        return self.class_factors[:, None] * self.hidden_factors

    def _responses(self, features: Tensor) -> Tensor:
        """Return the hidden units' inputs [N, C, K], in float32 or wider."""
        if features.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"Expected `features` of shape [N, {self.in_features}], but got {list(features.shape)}. "
                "Flatten each sample, or change `in_features`."
            )
        responses = F.linear(features, self.filters.flatten(end_dim=-2))
        if self.factors is not None:
            responses = F.linear(responses, self._mixing().flatten(end_dim=-2))
        responses = responses.to(torch.promote_types(responses.dtype, torch.float32))
        return responses.unflatten(-1, (self.num_classes, self.hidden)) + self.hidden_bias


def _check_size(name: str, value: int, minimum: int) -> None:
    if not isinstance(value, int) or value < minimum:
        raise ValueError(f"Expected `{name}` to be an integer of at least {minimum}, but got {value!r}.")
