"""The layers that can be a head, how to read and write them, and their copies."""

import copy
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from rgc_lightning.capture.state import Change
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import LinearHead
from rgc_lightning.layers.gated_softmax import GatedSoftmax
from rgc_lightning.layers.multi_depth import MultiDepthClassifier

_TOLERANCE = 0.02  # of the sum of an output's terms' magnitudes: a few roundings in bfloat16


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by their names without torch.compile's wrapper; a wrapper gives way to what it wraps."""
    modules = model.named_modules(remove_duplicate=False)
    return {f".{name}".replace("._orig_mod", "")[1:]: module for name, module in modules}


def layers_of(model: nn.Module, under: str = "") -> dict[str, nn.Module]:
    """Return each possible head at or below the dotted name `under`, by its first name. LoRA adapters are none."""
    names: dict[nn.Module, str] = {}
    for name, module in named_modules(model).items():
        if is_within(name, under) and ".lora_" not in f".{name}" and weight_of(module) is not None:
            names.setdefault(module, name)
    return {name: layer for layer, name in names.items()}


def weight_of(layer: nn.Module) -> Tensor | None:
    """Return the weight of a Linear, a Conv2d, a gated softmax, or a custom layer with one matrix."""
    if isinstance(layer, nn.Linear | nn.Conv2d | GatedSoftmax):
        return layer.weight
    matrices = [each for each in layer.parameters(recurse=False) if each.ndim == 2]
    is_custom = not type(layer).__module__.startswith("torch.") and not isinstance(layer, nn.Embedding)
    return matrices[0] if is_custom and len(matrices) == 1 and next(layer.children(), None) is None else None


def is_within(name: str, parent: str) -> bool:
    return not parent or f"{name}.".startswith(f"{parent}.")


def is_auxiliary(name: str) -> bool:
    """Return whether `name` is in an auxiliary classifier, such as GoogLeNet's, which only runs in training mode."""
    return any(part.lower().startswith("aux") for part in name.split("."))


def is_weight_average(holder: object) -> bool:
    """Return whether `holder` is one of torch's or timm's EMA and SWA wrappers."""
    return any(cls.__name__.startswith(("AveragedModel", "ModelEma")) for cls in type(holder).__mro__)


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


def is_plain(layer: nn.Module) -> bool:
    """Return whether `layer` is one whose weight is a parameter and whose formula is known."""
    is_known = isinstance(layer, nn.Conv2d | GatedSoftmax) or type(layer).forward is nn.Linear.forward
    return is_known and not parametrize.is_parametrized(layer) and isinstance(layer.weight, nn.Parameter)


class Head:
    """A layer that computes weight @ features + bias, on each sample or on each position of it."""

    row_norm: float | None = None  # of each output's weight vector, if the layer fixes it

    def __init__(self, name: str, layer: nn.Module) -> None:
        self.name, self.layer = name, layer
        self.bias: Tensor | None = getattr(layer, "bias", None)
        self.num_outputs, self.num_features = self.weight.flatten(1).shape
        self.device = self.weight.device

    @property
    def weight(self) -> Tensor:
        weight = weight_of(self.layer)
        assert weight is not None
        return weight

    def check_writable(self, model: nn.Module) -> None:
        if getattr(self.layer, "groups", 1) != 1:
            raise HeadInitError(f"`{self.name}` is a grouped convolution, which cannot be solved as a head.")
        weight = self.weight
        for other_name, other in named_modules(model).items():
            if other is not self.layer and any(parameter is weight for parameter in other.parameters(recurse=False)):
                raise HeadInitError(
                    f"The head `{self.name}` is tied to `{other_name}`, which writing it would change too. Give the "
                    "head a weight of its own."
                )

    def features(self, inputs: Tensor) -> Tensor:
        """Return what the weight is applied to, in the layout of the layer's `inputs`."""
        return inputs

    def by_position(self, values: Tensor) -> Tensor:
        """Return the layer's inputs or outputs as [B, P, C], with P = 1 for pooled ones."""
        if isinstance(self.layer, nn.Conv2d):
            return values.flatten(2).mT
        return values.reshape(len(values), -1, values.shape[-1])

    def like(self, outputs: Tensor, by_position: Tensor) -> Tensor:
        """Undo `by_position` for values that stand in for `outputs`."""
        values = by_position.mT if isinstance(self.layer, nn.Conv2d) else by_position
        return values.reshape(outputs.shape).to(outputs.dtype)

    def read(self) -> LinearHead:
        """Return the layer's linear part on the CPU in float64."""
        weight = self.weight.detach().flatten(1)
        bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias.detach()
        both = torch.cat([weight, bias[:, None]], 1).cpu().double()
        return LinearHead(both[:, :-1], both[:, -1])

    def values(self, head: LinearHead) -> dict[Tensor, Tensor]:
        """Return the value of each of the layer's parameters at which it computes `head`."""
        weight, bias = (part.to(self.weight.dtype) for part in head)
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise HeadInitError(f"The solved weights of `{self.name}` overflow {weight.dtype}. Normalise the features.")
        if isinstance(self.layer, GatedSoftmax):
            started = copy.deepcopy(self.layer)
            started.start_from_linear(weight, bias)
            return {own: new.detach() for own, new in zip(self.layer.parameters(), started.parameters(), strict=True)}
        return self._weight_values(weight) | ({} if self.bias is None else {self.bias: bias})

    def disagreement(self, head: LinearHead, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return for each position how many of the layer's `outputs` are not those that `head` gives its `inputs`."""
        features, (weight, bias) = self.features(inputs).float(), LinearHead(*(p.float() for p in head)).to(self.device)
        layer = self.layer

        def affine(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            if not isinstance(layer, nn.Conv2d):
                return F.linear(features, weight, bias)
            return F.conv2d(features, weight.view_as(layer.weight), bias, layer.stride, layer.padding, layer.dilation)

        allowed = _TOLERANCE * affine(features.abs(), weight.abs(), bias.abs()) + 1e-3
        return self.by_position((outputs - affine(features, weight, bias)).abs() > allowed).sum(2)

    def _weight_values(self, weight: Tensor) -> dict[Tensor, Tensor]:
        return {self.weight: weight.reshape(self.weight.shape)}


def change_with_copies(
    model: nn.Module, holders: Iterable[Any], values: dict[Tensor, Tensor], in_loss: Container[Tensor] = ()
) -> Change:
    """Return the change to `values`, in `model` and in each copy of it or of its head, such as an EMA or SWA average.

    Copies are looked for in `model` and in the attributes of `holders`. A library's average is known by its class,
    and any other copy by its equal parameters, unless they are all zero or it trains `in_loss` as a layer of its own.
    """
    owners = [name for name, part in model.named_modules() if any(p in values for p in part.parameters(recurse=False))]
    originals = [part for name, part in model.named_modules() if any(is_within(owner, name) for owner in owners)]
    twins = [(twin, is_average) for twin, is_average in _possible_copies(model, holders) if twin not in originals]

    def in_copies(originals: list[nn.Module], values: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        copied: dict[Tensor, Tensor] = {}
        for (twin, is_average), original in itertools.product(twins, originals):
            if type(twin) is not type(original):
                continue
            theirs, ours = _tensors(twin), _tensors(original)
            if not all(name in ours and ours[name].shape == tensor.shape for name, tensor in theirs.items()):
                continue
            pairs = [(each, ours[name]) for name, each in twin.named_parameters()]
            is_same = is_average or all(each not in in_loss and torch.equal(each, own.to(each)) for each, own in pairs)
            if is_same and (is_average or any(each.any() for each, _ in pairs if each.ndim > 1)):
                copied |= {tensor: values[ours[name]] for name, tensor in theirs.items() if ours[name] in values}
        return copied

    copied = in_copies(originals, values)
    # An average may be kept in parts. But a copy of the backbone alone is a teacher, which keeps its statistics.
    if copied and all(isinstance(tensor, nn.Parameter) for tensor in copied):
        moved = {tensor: value for tensor, value in values.items() if not torch.equal(tensor, value.to(tensor))}
        siblings = (part for each in originals for part in each.children())
        copied |= in_copies([part for part in siblings if not moved.keys().isdisjoint(part.buffers())], moved)
    values = values | copied
    networks = model, *(twin for twin, _ in twins)
    parts = {part for each in networks for part in each.modules() if isinstance(part, MultiDepthClassifier)}
    return Change(values, [part.follow_scale for part in parts if part.scale in values])


def _possible_copies(model: nn.Module, holders: Iterable[Any]) -> Iterator[tuple[nn.Module, bool]]:
    """Yield modules, each with whether a library averages into it."""
    # PEFT keeps the head that it replaces as `original_module`, for when its adapter is off.
    found: list[Any] = [part for name, part in model.named_modules() if not name.endswith("original_module")]
    for value in (value for owner in (model, *holders) for value in vars(owner).values()):
        held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        found += itertools.islice(held, 8)  # a container hides a module from `parameters`
    for wrapper in [each for each in found if not (callable(each) or is_weight_average(each))]:  # as in YOLO's ModelEMA
        found += getattr(wrapper, "__dict__", {}).values()
    for each in found:
        if is_weight_average(each):
            yield each.module if hasattr(each, "module") else each.ema, True
        elif isinstance(each, nn.Module):
            yield each, False


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
