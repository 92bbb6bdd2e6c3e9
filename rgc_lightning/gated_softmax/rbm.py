"""Class-wise RBM pretraining.

Each class of a gated softmax is a restricted Boltzmann machine over binary pixels: its gates are the RBM's weights, its
linear term is the visible bias, and its logit is the negative free energy.
"""

import torch
from torch import Tensor

from rgc_lightning.devices import has_fused_optimizers, send
from rgc_lightning.gated_softmax.factorize import factorize
from rgc_lightning.layers.gated_softmax import GatedSoftmax

_BATCH_SIZE = 32  # rows of each class in a step, and Gibbs chains for each class
_BALANCING_ROWS = 5000


@torch.no_grad()
def pretrain_rbms(
    layer: GatedSoftmax,
    pixels: Tensor,
    labels: Tensor,
    steps: int,
    lr: float = 3e-3,
    weight_decay: float = 1.0,
    persistent: bool = True,
    center: Tensor | float = 0.0,
) -> None:
    """Fit one RBM to each class by contrastive divergence, and write them into `layer`.

    The RBMs start from the layer's gates and hidden biases. A factored layer receives their best fit at its rank.

    Args:
        layer: The layer to overwrite.
        pixels: [N, D], between 0 and 1.
        labels: [N], with every class present.
        steps: AdamW steps. The learning rate `lr` falls to zero over the second half.
        weight_decay: AdamW's decay of the RBMs' weights.
        persistent: Whether the Gibbs chains run on from step to step, or restart from the data (CD-1).
        center: What the caller subtracts from the pixels before calling the layer, [D] or a number.
    """
    if not 0 <= pixels.min() <= pixels.max() <= 1:
        raise ValueError(
            f"RBM pretraining expects inputs between 0 and 1, but got {pixels.min():.3g} to {pixels.max():.3g}. "
            "Rescale them, or train without pretraining."
        )
    labels = labels.cpu()
    members = [(labels == label).nonzero()[:, 0] for label in range(layer.num_classes)]
    if missing := [label for label, rows in enumerate(members) if not len(rows)]:
        raise ValueError(f"RBM pretraining needs rows of all {layer.num_classes} classes, but got none of {missing}.")

    gates = layer.gate_weights().to(torch.float32, copy=True)  # [C, K, D]
    hidden_bias = layer.hidden_bias[:, None].to(torch.float32, copy=True)  # [C, 1, K]
    visible_bias = pixels.float().mean(dim=0).logit(eps=0.01).repeat(layer.num_classes, 1, 1)  # [C, 1, D]
    optimizer = torch.optim.AdamW([gates], lr=lr, weight_decay=weight_decay, fused=has_fused_optimizers(gates.device))
    optimizer.add_param_group({"params": [hidden_bias, visible_bias], "weight_decay": 0.0})
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / max(steps, 1))))

    def draw() -> Tensor:
        chosen = torch.stack([rows[torch.randint(len(rows), (_BATCH_SIZE,))] for rows in members])
        return (pixels[send(chosen, pixels.device)] - center).float()

    def infer(visible: Tensor) -> Tensor:
        return torch.baddbmm(hidden_bias, visible, gates.mT).sigmoid()

    chain_hidden = infer(draw())
    for _ in range(steps):
        data = draw()
        data_hidden = infer(data)
        hidden = _sample(chain_hidden if persistent else data_hidden)
        chain = (_sample(torch.baddbmm(visible_bias, hidden, gates).sigmoid()) - center).float()
        chain_hidden = infer(chain)
        # The gradient of the negative log-likelihood: the model's statistics minus the data's.
        gates.grad = torch.cat([chain_hidden, -data_hidden], dim=1).mT @ torch.cat([chain, data], dim=1)
        hidden_bias.grad = (chain_hidden - data_hidden).sum(dim=1, keepdim=True)
        visible_bias.grad = (chain - data).sum(dim=1, keepdim=True)
        optimizer.step()
        schedule.step()

    layer.weight.copy_(visible_bias[:, 0])
    layer.hidden_bias.copy_(hidden_bias[:, 0])
    if layer.factors is None:
        layer.filters.copy_(gates)
    else:
        factors = (layer.class_factors, layer.hidden_factors, layer.filters)
        for parameter, fitted in zip(factors, factorize(gates, layer.class_factors, layer.hidden_factors), strict=True):
            parameter.copy_(fitted)
    # Each RBM's score is off by its unknown log partition function. Start with the classes level on average.
    sample = pixels[torch.randperm(len(pixels))[:_BALANCING_ROWS]] - center
    layer.bias.sub_(layer(sample.to(layer.weight.dtype)).mean(dim=0))


def _sample(probabilities: Tensor) -> Tensor:
    return (torch.rand_like(probabilities) < probabilities).float()  # on a CPU, faster than torch.bernoulli
