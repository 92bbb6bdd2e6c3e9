"""Run one batch while watching some layers."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rgc_lightning.heads.labels import check_range
from rgc_lightning.heads.layers import Layer, as_rows, classes_of
from rgc_lightning.heads.loss import Backward, LossWatch


@dataclass(frozen=True)
class Runner:
    """One way to take a batch through a model.

    Attributes:
        prepare: Turns a loader's batch into the model's.
        step: Takes a prepared batch, its index and its class indices to a scalar loss.
        loss: "real" for the loss that training minimises, which then has the last word on each row's label; "probe"
            for one that merely rewards the labelled logit; "unusable" if `step` may fail once it is past the head.
        note: What the report should say if this runner is used.
        reach_detector: Stands in for `step` on a detector, if `step` needs a classifier's logits.
    """

    prepare: Callable[[Any], Any]
    step: Callable[[Any, int, Tensor], Tensor | None]
    loss: Literal["real", "probe", "unusable"]
    note: str | None = None
    reach_detector: Callable[[Any], Any] | None = None


class Batch(NamedTuple):
    """The arguments of a runner's step."""

    prepared: Any
    position: int
    labels: Tensor


@dataclass
class Trace:
    """What the watched layers saw, by name, in the order of their first calls."""

    calls: dict[str, int] = field(default_factory=dict)
    features: dict[str, Tensor] = field(default_factory=dict)  # [N, D], only of layers that see one row a sample
    outputs: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)  # [N, K], only of layers that the loss reads directly
    out_of_range: list[Tensor] = field(default_factory=list)  # counts of labels that the loss would fail on
    gain: float = 1.0
    has_loss: bool = False

    def record(self, name: str, layer: Layer, args: Any, kwargs: Any) -> bool:
        """Note a call, and return whether its input is one row a sample."""
        self.calls[name] = self.calls.get(name, 0) + 1
        rows = as_rows(layer, (*args, *kwargs.values())[0].detach())
        if rows is not None:
            self.features[name] = rows.clone()
        return rows is not None


class _Done(BaseException):
    """Ends a step early. It is no `Exception`, so that the user's own handlers let it through."""


def trace_to_layers(runner: Runner, batch: Batch, layers: dict[str, Layer], trace: Trace) -> Trace:
    """Fill `trace` with the inputs and outputs of `layers`, and abandon the step once all have run."""

    def watch(name: str, layer: Layer, args: Any, kwargs: Any, output: Tensor) -> None:
        if trace.record(name, layer, args, kwargs):
            trace.outputs[name] = output.flatten(1).clone()
        if len(trace.calls) == len(layers):
            raise _Done

    with hooked(layers, watch), suppress(_Done, Backward), torch.no_grad():
        runner.step(*batch)
    return trace


def trace_to_loss(
    runner: Runner, batch: Batch, layers: dict[str, Layer], ignore_index: int, gain: bool = False
) -> Trace:
    """Run the whole step with the outputs of `layers` cut from the graph, and take the loss's gradient at each cut.

    A layer gets a gradient only if no other watched layer lies between it and the loss. Pooled outputs are replaced by
    zeros, where the gradient shows the loss's targets and nothing of the present weights. With `gain`,
    also measure that, which waits for the device.
    """
    trace, watch, exits = Trace(), LossWatch(), ExitStack()
    cuts: dict[str, Tensor] = {}

    def cut(name: str, layer: Layer, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if not trace.record(name, layer, args, kwargs):
            return output.detach()
        if not cuts:
            exits.enter_context(watch)  # only from here on, because it slows every torch call
        if name not in cuts:
            cuts[name] = torch.zeros(output.shape[1:].numel(), device=output.device).repeat(len(output), 1)
            cuts[name].requires_grad_()
        if len(cuts[name]) != len(output):
            return output.detach()
        return cuts[name].to(output.dtype, copy=True).view(output.shape)

    with torch.enable_grad(), hooked(layers, cut), exits:
        try:
            loss = runner.step(*batch)
        except Backward as stop:
            loss = stop.args[0]
        except IndexError:
            if trace.features:
                check_range(batch.labels, classes_of(layers[list(trace.features)[-1]]), ignore_index)
            raise
    trace.out_of_range, trace.has_loss = watch.out_of_range, loss is not None
    if cuts and loss is not None and loss.requires_grad:
        trace.gain = watch.gain(list(cuts.values())) if gain else 1.0
        gradients = torch.autograd.grad(loss, list(cuts.values()), torch.ones_like(loss), allow_unused=True)
        trace.gradients = {name: found for name, found in zip(cuts, gradients, strict=True) if found is not None}
    return trace


def hooked(layers: Mapping[str, Layer], hook: Callable[..., Tensor | None]) -> ExitStack:
    """Call `hook` with each layer's name, itself, its arguments and its output, until the result is closed."""
    with ExitStack() as handles:
        for name, layer in layers.items():
            handles.enter_context(layer.register_forward_hook(partial(hook, name), with_kwargs=True))
        return handles.pop_all()
