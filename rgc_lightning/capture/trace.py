"""Run a step once while watching some layers, and then evaluate its loss at any other outputs of those layers."""

import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from rgc_lightning.capture.layers import weight_of
from rgc_lightning.capture.state import isolated_randomness, saved_randomness
from rgc_lightning.errors import StopStep

Counts = defaultdict[str, Any]  # integers, which may be tensors on the device

REUSED_BATCHES = 8  # at the start of the pass, to find the heads and to verify them
_LABEL_LOSSES = {loss: inspect.signature(loss) for loss in (F.cross_entropy, F.nll_loss)}
_LINKS = {"cross_entropy", "softmax", "log_softmax", "binary_cross_entropy_with_logits", "sigmoid", "log_sigmoid"}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
_serials = itertools.count()


@dataclass(frozen=True)
class Step:
    """One way to take a batch through a model.

    Attributes:
        prepare: Turns a loader's batch into the model's.
        run: Takes a prepared batch and its index to the loss, or to None for a batch that it skips.
        faults: For an error message, the count of what is wrong. It stays on the device until the pass is over.
    """

    prepare: Callable[[Any], Any]
    run: Callable[[Any, int], Any]
    faults: Counts = field(default_factory=lambda: defaultdict(int))

    def prepared(self, batch: Any, index: int) -> Any:
        """Prepare `batch`, or a copy if it is one of those that are used again: a step may write to its batch."""
        return self.prepare(cloned(batch) if index < REUSED_BATCHES else batch)


@dataclass(eq=False)
class Call:
    """One call of a watched layer."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Tensor  # a leaf: the graph is cut here
    is_pooled: bool  # whether it has one position for each sample
    inputs_train: bool = False  # whether a parameter that trains lies before it
    feeds_layer: bool = False  # whether another watched layer reads its outputs

    @property
    def inputs(self) -> Tensor:
        return (*self.args, *self.kwargs.values())[0]


Key = tuple[str, int]  # a layer's name, and which of its calls


@dataclass(eq=False)
class _Operation:
    """A recorded torch call. Among its arguments, a `_Result` stands for each tensor that follows from a cut."""

    func: Any
    arguments: Any
    cut: Key | None = None  # for a layer's call, whose `arguments` are then its outputs
    autocast: tuple[str, torch.dtype] | None = None
    serial: int = field(default_factory=lambda: next(_serials))


class _Result(NamedTuple):
    operation: _Operation
    place: int


class Tape(TorchFunctionMode):
    """Records what a step computes from the cuts, so that it can be replayed without running the backbone again.

    It also ends the step at `backward`, and makes the gradient of `cross_entropy` show only each row's class.
    """

    def __init__(self, faults: Counts, mute_dropout: bool) -> None:
        super().__init__()
        self.results = WeakTensorKeyDictionary()
        self.faults, self.mute_dropout, self.muted_dropout = faults, mute_dropout, False
        self.reads_gradients = False  # of the backbone, as gradient reversal and Grad-CAM do

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward:
            raise StopStep(args[0])
        if func is torch.autograd.grad:  # for the inputs, as in a gradient penalty, it is zero: the graph is cut
            kwargs = kwargs | {"allow_unused": True, "materialize_grads": True}
            return tuple(each.detach() for each in func(*args, **kwargs))
        self.reads_gradients |= func is Tensor.register_hook or func is Tensor.retain_grad
        if self.mute_dropout:
            if func in _DROPOUTS and kwargs["training"] and kwargs["p"]:
                self.muted_dropout, kwargs = True, kwargs | {"training": False}
            elif func is F.scaled_dot_product_attention and kwargs.get("dropout_p"):
                self.muted_dropout, kwargs = True, kwargs | {"dropout_p": 0.0}
        if not any(isinstance(each, Tensor) and each.requires_grad for each in _flat((args, kwargs))):
            return func(*args, **kwargs)
        if func in _LABEL_LOSSES:
            args, kwargs = args[:1], self._safe_labels(_LABEL_LOSSES[func].bind(*args, **kwargs))
        arguments = _mapped(lambda each: self.results.get(each, each), (args, kwargs), Tensor)
        in_place = _is_in_place(func, kwargs)
        if in_place and isinstance(arguments[0][0], Tensor):
            arguments = (args[0].clone(), *arguments[0][1:]), arguments[1]
        result = func(*args, **_unsmoothed(func, kwargs))
        if any(isinstance(each, _Result) for each in _flat(arguments)):
            operation = _Operation(func, arguments)
            for index, each in enumerate(_as_tuple(args[0] if in_place else result)):
                if isinstance(each, Tensor) and each.requires_grad:
                    self.results[each] = _Result(operation, index)
                    if torch.is_autocast_enabled(kind := each.device.type):
                        operation.autocast = kind, torch.get_autocast_dtype(kind)
        return result

    def operations_behind(self, loss: Tensor) -> list[_Operation]:
        """Return the operations that `loss` follows from, in their order."""
        found, pending = set(), [self.results.get(loss)]
        while pending:
            if isinstance(each := pending.pop(), _Result) and each.operation not in found:
                found.add(each.operation)
                pending += _flat(each.operation.arguments)
        return sorted(found, key=lambda operation: operation.serial)

    def _safe_labels(self, call: inspect.BoundArguments) -> dict[str, Any]:
        call.apply_defaults()
        given, classes = call.arguments, call.arguments.pop("input").shape[:2][-1]
        if not (target := given["target"]).is_floating_point():  # on a GPU, a label out of range would be fatal
            outside = ((target < 0) | (target >= classes)) & (target != given["ignore_index"])
            self.faults[f"labels are out of range: expected 0 to {classes - 1}."] += outside.sum()
            given["target"] = target.long().masked_fill(outside, given["ignore_index"])
        return given


class Trace:
    """What some `layers` saw in one run of `step`, with their outputs cut from the graph.

    Args:
        step: What to run.
        batch: A prepared batch.
        index: Its index.
        layers: The layers to watch, by name.
        mute_dropout: Whether to switch functional dropout off. That slows every torch call before the layers.
        repeatable: Keep a copy of the batch, and find the loss at other outputs by running the step again. That is for
            a loss that the tape cannot follow, such as a scripted one.
        trainable: When looking for the head: the parameters that train. Calls then learn their place in the graph, and
            those of hidden layers on many positions are forgotten, to save memory.
        substitutes: Outputs to use in place of the layers' own.

    Attributes:
        calls: In their order.
        counts: How often each layer ran.
        loss: None if the step skipped the batch.
    """

    def __init__(
        self,
        step: Step,
        batch: Any,
        index: int,
        layers: Mapping[str, nn.Module],
        mute_dropout: bool,
        repeatable: bool = False,
        trainable: set[Tensor] | None = None,
        substitutes: Mapping[Key, Tensor] | None = None,
    ) -> None:
        self.calls: dict[Key, Call] = {}
        self.counts: Counter[str] = Counter()
        self.tape, self._is_taping = Tape(step.faults, mute_dropout), mute_dropout or trainable is not None
        self._trainable, self._substitutes = trainable, substitutes or {}
        self.repeat: Callable[[Mapping[Key, Tensor]], Trace] | None = None
        if repeatable:
            device = next(next(iter(layers.values())).parameters()).device
            kept, rewind = cloned(batch), saved_randomness(device)

            def repeat(outputs: Mapping[Key, Tensor]) -> Trace:
                with isolated_randomness(device):
                    rewind()
                    watched, again = {name: layers[name] for name, _ in outputs}, Step(step.prepare, step.run)
                    return Trace(again, cloned(kept), index, watched, mute_dropout, substitutes=outputs)

            self.repeat = repeat
        with torch.enable_grad(), hooked(layers, self._cut), ExitStack() as self._taping:
            if self._is_taping:
                self._taping.enter_context(self.tape)
            try:
                loss = step.run(batch, index)
            except StopStep as stop:
                (loss,) = stop.args
        self.loss: Tensor | None = loss if isinstance(loss, Tensor) else None

    @cached_property
    def operations(self) -> list[_Operation]:
        return [] if self.loss is None else self.tape.operations_behind(self.loss)

    def parameters_reaching_loss(self) -> set[Tensor]:
        """Return those that no watched layer stands in front of."""
        return {leaf for leaf in _leaves(self.loss) if isinstance(leaf, nn.Parameter)}

    def calls_reaching_loss(self) -> dict[Key, Call]:
        reached = {getattr(leaf, "rgc_cut", (None,))[0] for leaf in _leaves(self.loss)}
        return {key: call for key, call in self.calls.items() if key in reached}

    def names_after(self, key: Key) -> list[str]:
        """Return the names of the operations between a call and the loss, for a message."""
        after: list[_Operation] = []
        for operation in self.operations:
            inputs = [each.operation for each in _flat(operation.arguments) if isinstance(each, _Result)]
            after += [operation] if operation.cut == key or any(each in after for each in inputs) else []
        return list(dict.fromkeys(each.func.__name__.strip("_") for each in after if each.func is not None))

    def loss_at(
        self, outputs: Mapping[Key, Tensor], links: list[Tensor] | None = None, smoothing: bool = True
    ) -> Tensor:
        """Return the loss if the calls had given these `outputs`. Each softmax's or sigmoid's input goes to `links`."""
        if self.repeat is not None:
            again = self.repeat(outputs)
            assert again.loss is not None
            if links is not None and again.operations:
                again.loss_at(outputs, links)
            return again.loss.sum()
        values: dict[_Operation, tuple[Any, ...]] = {}

        def value_of(each: _Result) -> Any:
            return values[each.operation][each.place]

        for operation in self.operations:
            if operation.cut is not None:
                own = operation.arguments  # whose memory layout the step may rely on
                values[operation] = (torch.empty_like(own).copy_(outputs.get(operation.cut, own)),)
                continue
            args, kwargs = _mapped(value_of, operation.arguments, _Result)
            if links is not None and operation.func.__name__ in _LINKS and args:
                links.append(args[0])
            if in_place := _is_in_place(operation.func, kwargs):
                args = args[0].clone(), *args[1:]
            with torch.autocast(*operation.autocast) if operation.autocast else nullcontext():
                result = operation.func(*args, **kwargs if smoothing else _unsmoothed(operation.func, kwargs))
            values[operation] = _as_tuple(args[0] if in_place else result)
        return value_of(self.tape.results[self.loss]).sum()

    @torch.enable_grad()
    def gradient(self, key: Key, outputs: Mapping[Key, Tensor]) -> Tensor:
        """Return a multiple of the loss's gradient for the call `key` at these `outputs`, which include that call's."""
        leaf = outputs[key].detach().requires_grad_()
        return _gradient(self.loss_at({**outputs, key: leaf}, smoothing=False), leaf)

    def prefer_replay(self, keys: list[Key]) -> None:
        """Stop repeating the step, if the tape gives its true gradient for the calls `keys`."""
        assert self.loss is not None
        repeat, self.repeat = self.repeat, None
        for key in keys:
            outputs = self.calls[key].outputs
            true = _gradient(self.loss, outputs).nan_to_num()
            replayed = self.gradient(key, {key: outputs}).nan_to_num() if self.operations else None
            if replayed is None or (replayed - true).norm() > 0.02 * true.norm():
                self.repeat = repeat

    def _cut(self, name: str, layer: nn.Module, args: Any, kwargs: Any, outputs: Any) -> Tensor | None:
        inputs, weight = (*args, *kwargs.values(), None)[0], weight_of(layer)
        if not (isinstance(inputs, Tensor) and isinstance(outputs, Tensor) and inputs.ndim == outputs.ndim > 1):
            return None
        assert weight is not None
        if weight.ndim == 2 and sorted(weight.shape) != sorted((inputs.shape[-1], outputs.shape[-1])):
            return None
        if not self._is_taping:  # only from here on, because it slows every torch call
            self._is_taping = True
            self._taping.enter_context(self.tape)
        key = name, self.counts[name]
        self.counts[name] += 1
        # The step may write to the features afterwards, but hidden layers' are too large to copy.
        keep = Tensor.detach if self._trainable is not None and not _is_pooled(layer, outputs) else _copy
        args, kwargs = _mapped(keep, (args, kwargs), Tensor)
        leaf = self._substitutes[key] if key in self._substitutes else outputs.detach().requires_grad_()
        call = self.calls[key] = Call(name, args, kwargs, leaf, _is_pooled(layer, outputs))
        if self._trainable is not None:
            self._place(key, call, inputs, any(each in self._trainable for each in layer.parameters()))
        result = leaf.clone()  # the step may write to it
        self.tape.results[result] = _Result(_Operation(None, leaf.detach(), key), 0)
        return result

    def _place(self, key: Key, call: Call, inputs: Tensor, layer_trains: bool) -> None:
        assert self._trainable is not None
        for leaf in _leaves(inputs):
            earlier, trains = getattr(leaf, "rgc_cut", (None, leaf in self._trainable))
            call.inputs_train |= trains
            if earlier in self.calls:
                self.calls[earlier].feeds_layer = True
                if not self.calls[earlier].is_pooled:
                    del self.calls[earlier]
        call.outputs.rgc_cut = key, call.inputs_train or layer_trains  # type: ignore[attr-defined]


def hooked(layers: Mapping[str, nn.Module], hook: Callable[..., Tensor | None]) -> ExitStack:
    """Call `hook` with each layer's name, itself, its arguments and its output, until the result is closed."""
    with ExitStack() as handles:
        for name, layer in layers.items():
            handles.enter_context(layer.register_forward_hook(partial(hook, name), with_kwargs=True))
        return handles.pop_all()


def takes_two_arguments(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def cloned(batch: Any) -> Any:
    return apply_to_collection(batch, Tensor, Tensor.clone, allow_frozen=True)


def _gradient(loss: Tensor, leaf: Tensor) -> Tensor:
    if not loss.requires_grad:
        return torch.zeros_like(leaf, dtype=torch.float32)
    # A mean over many rows would underflow in float16. A power of two changes no digit.
    rows = leaf.numel() // (leaf.shape[1] if leaf.ndim == 4 else leaf.shape[-1])
    scale = torch.full_like(loss, 2 ** min(14, rows.bit_length() - 1))
    return torch.autograd.grad(loss, leaf, scale, retain_graph=True, materialize_grads=True)[0].float()


def _leaves(tensor: Tensor | None) -> Iterator[Tensor]:
    """Yield the tensors at which the autograd graph behind `tensor` starts."""
    pending, seen = [None if tensor is None else tensor.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def _unsmoothed(func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Under class weights, label smoothing can pull a row towards a rare class more than towards its own."""
    return kwargs | {"label_smoothing": 0.0} if func is F.cross_entropy else kwargs


def _is_pooled(layer: nn.Module, outputs: Tensor) -> bool:
    return (outputs.shape[2:] if isinstance(layer, nn.Conv2d) else outputs.shape[1:-1]).numel() == 1


def _is_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _flat(value: Any) -> list[Any]:
    if type(value) not in (tuple, list, dict):
        return [value]
    return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in _flat(each)]


def _mapped(function: Callable[[Any], Any], value: Any, kind: type) -> Any:
    """Like `apply_to_collection`, but it enters only plain containers, which is faster."""
    if type(value) is dict:
        return {name: _mapped(function, each, kind) for name, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, each, kind) for each in value)
    return function(value) if isinstance(value, kind) else value
