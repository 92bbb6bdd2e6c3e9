"""The layers that can be a head, and how to read and write them."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from rgc_lightning.capture.errors import HeadInitError
from rgc_lightning.gaussian import LinearHead
from rgc_lightning.layers.gated_softmax import GatedSoftmax

Layer = nn.Linear | nn.Conv2d | GatedSoftmax


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by their names without torch.compile's wrapper; a wrapper gives way to what it wraps."""
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod"): module
        for name, module in model.named_modules(remove_duplicate=False)
    }


def layers_of(model: nn.Module, under: str = "") -> dict[str, Layer]:
    """Return each layer at or below the dotted name `under`, by its first name. LoRA adapters are no heads."""
    names: dict[Layer, str] = {}
    for name, module in named_modules(model).items():
        if isinstance(module, Layer) and is_within(name, under) and ".lora_" not in f".{name}":
            names.setdefault(module, name)
    return {name: layer for layer, name in names.items()}


def is_within(name: str, parent: str) -> bool:
    return not parent or f"{name}.".startswith(f"{parent}.")


def is_auxiliary(name: str) -> bool:
    """Return whether `name` is in an auxiliary classifier, such as GoogLeNet's, which only runs in training mode."""
    return any(part.lower().startswith("aux") for part in name.split("."))


def is_weight_average(holder: object) -> bool:
    """Return whether `holder` is one of torch's or timm's EMA and SWA wrappers."""
    return any(cls.__name__.startswith(("AveragedModel", "ModelEma")) for cls in type(holder).__mro__)


def outputs_of(layer: Layer) -> int:
    return layer.weight.shape[0]


def classes_of(layer: Layer) -> int:
    """Return the number of classes, which is two for a single logit."""
    return max(2, outputs_of(layer))


def as_rows(layer: Layer, features: Tensor) -> Tensor | None:
    """Return a layer's input as [N, D], or None if the layer sees several tokens or positions of each sample."""
    width = layer.weight.shape[1]
    is_pooled = features.ndim > 1 and features.shape[1:].numel() == width == layer.weight.shape[1:].numel()
    return features.reshape(len(features), width) if is_pooled else None


def check_model(model: nn.Module) -> None:
    """Refuse models on which hooks or writes would silently do nothing."""
    if isinstance(model, torch.jit.ScriptModule) or (
        not layers_of(model) and any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
    ):
        raise HeadInitError("A TorchScript model takes no hooks. Call `init_head` before scripting it.")
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            raise HeadInitError(f"`{name}` is lazy and has no shape yet. Run one batch through the model first.")
        if type(parameter).__name__ in ("DTensor", "FlatParameter"):
            raise HeadInitError(f"`{name}` is sharded. Call `init_head` before wrapping the model.")


def check_writable(model: nn.Module, name: str, layer: Layer) -> None:
    if parametrize.is_parametrized(layer) or not isinstance(layer.weight, nn.Parameter):
        raise HeadInitError(
            f"The head `{name}` is parametrized (weight norm, spectral norm or pruning), so a written weight would "
            "have no effect. Call `init_head` before adding the parametrization."
        )
    for other_name, other in named_modules(model).items():
        if other is not layer and any(parameter is layer.weight for parameter in other.parameters(recurse=False)):
            raise HeadInitError(
                f"The head `{name}` is tied to `{other_name}`, which writing it would change too. Give the head a "
                "weight of its own."
            )


def linear_part(layer: Layer) -> LinearHead:
    """Return the layer's weight and bias on the CPU in float64."""
    weight = layer.weight.detach().cpu().double().flatten(1)
    return LinearHead(
        weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().cpu().double()
    )


def read_head(layer: Layer) -> LinearHead:
    """Return the layer's linear part, a single logit as two classes."""
    weight, bias = linear_part(layer)
    if len(weight) == 1:
        return LinearHead(torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2)
    return LinearHead(weight, bias)


def fit_outputs(layer: Layer, head: LinearHead) -> LinearHead:
    """Return `head` with as many outputs as `layer`: a single logit is the difference of two classes."""
    return LinearHead(head.weight.diff(dim=0), head.bias.diff()) if len(head.bias) > outputs_of(layer) else head


def values_for(name: str, layer: Layer, head: LinearHead) -> dict[Tensor, Tensor]:
    """Return the value of each of `layer`'s parameters at which it computes `head`."""
    weight, bias = (part.to(layer.weight.dtype) for part in fit_outputs(layer, head))
    if not (weight.isfinite().all() and bias.isfinite().all()):
        raise HeadInitError(f"The solved weights of `{name}` overflow {weight.dtype}. Normalise the features.")
    if isinstance(layer, GatedSoftmax):
        started = copy.deepcopy(layer)
        started.start_from_linear(weight, bias)
        return {own: new.detach() for own, new in zip(layer.parameters(), started.parameters(), strict=True)}
    values: dict[Tensor, Tensor] = {layer.weight: weight.reshape(layer.weight.shape)}
    if layer.bias is not None:
        values[layer.bias] = bias
    return values
