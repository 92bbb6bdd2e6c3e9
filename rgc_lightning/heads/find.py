"""Find the heads by whose output reaches the loss, and each one's task by how the loss responds to it."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rgc_lightning.capture.layers import Head, is_auxiliary, is_plain, is_within, layers_of, named_modules
from rgc_lightning.capture.normalized import normalized_form
from rgc_lightning.capture.trace import Counts, Trace
from rgc_lightning.devices import send
from rgc_lightning.errors import HeadInitError
from rgc_lightning.heads.job import Job
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.tasks import TASKS
from rgc_lightning.tasks.classification import has_softmax_on_part
from rgc_lightning.tasks.detection.adapter import ADAPTERS, DetectorAdapter
from rgc_lightning.tasks.multi_depth import MultiDepth
from rgc_lightning.tasks.task import Reading, Response, StepTask, Task, Wiring

LABEL_KEYS = ("label", "labels", "target", "targets", "y")
SEVERAL_TASKS = "Its outputs serve several tasks, a softmax among them. Give each task a layer of its own."
_FORWARD = "forward=, a function from the model and a batch to the head's outputs"
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "conv")
_LAYER_FUNCTIONS = (*_PRODUCTS, "batch_norm", "layer_norm")


class Plan(NamedTuple):
    """What one rank has found out about a head, and all ranks follow."""

    task: type[StepTask]
    wiring: Wiring
    form: tuple[type[Head], tuple[Any, ...]]


class Finding(NamedTuple):
    plans: dict[str, Plan]
    unsolved: list[str]  # layers that look like heads too
    in_loss: list[str]  # the parameters that the loss trains
    has_functional_dropout: bool
    reads_gradients: bool
    must_repeat: bool  # whether the loss can only be found at other outputs by running the step again


class StepReader:
    """Runs a step as far as its loss, and reads each head's features and the loss's response to it.

    No head is looked for in the modules that `outside` names.
    """

    def __init__(self, job: Job, outside: list[str]) -> None:
        self._model, self._step, self._options, self._trainable = job.model, job.step, job.options, job.trainable
        self._mute_dropout, self._must_repeat = not job.dropout, True
        layers = _candidates(job.model, job.options.head_names).items()
        self._layers = {name: layer for name, layer in layers if not any(is_within(name, each) for each in outside)}
        self._first: tuple[Any, Trace, Tensor | None] | None = None
        self.tasks: dict[str, Task] = {}
        self.in_loss: set[Tensor] = set()
        self.notes: tuple[str, ...] = ()
        self.reads_gradients = False

    def find(self, batch: Any, index: int) -> Finding | None:
        """Return what the step does with this batch, or None if it skips it."""
        trace, labels = self._trace(batch, index, self._trainable)
        if trace.loss is None:
            return None
        raise_faults(self._step.faults)
        reached = {name: call for (name, _), call in trace.calls_reaching_loss().items()}
        # Beside a head that trains, a frozen one is a teacher's.
        training = [name for name in reached if self._trainable.intersection(self._layers[name].parameters())]
        names = training or list(reached)
        once = sorted((name for name in names if trace.counts[name] == 1), key=is_auxiliary)
        trace.prefer_replay([(name, 0) for name in once])
        for name in once:
            reached[name].feeds_layer |= any(each.startswith(_LAYER_FUNCTIONS) for each in trace.names_after((name, 0)))
        last = [name for name in once if not reached[name].feeds_layer]
        coupled = {name: [other for other in last if _are_coupled(trace, name, other)] for name in once}

        plans = {}
        for name in once:
            call, head = reached[name], Head(name, self._layers[name])
            partners = [other for other in coupled[name] if reached[other].outputs.shape == call.outputs.shape]
            response = Response(trace, head, _wiring(trace, head, [name, *partners]), _for(labels, call.outputs))
            if task := next((task for task in TASKS if task.matches(response)), None):
                form = (Head, ()) if is_plain(head.layer) else normalized_form(name, head.layer, call)
                plans[name] = Plan(task, response.wiring._replace(is_shared=has_softmax_on_part(response)), form)
        pulls = (trace.gradient((name, 0), {(name, 0): _noise(reached[name].outputs)}).any() for name in once)
        if once and not plans and not any(pulls):
            return None  # as under a Dice loss on empty masks
        self._check(trace, names, plans, coupled)
        self._first = batch, trace, labels
        trained = trace.parameters_reaching_loss().union(*(self._layers[name].parameters() for name in reached))
        in_loss = [name for name, each in self._model.named_parameters() if each in trained and each in self._trainable]
        others = (name for name in self._layers if name not in plans)
        unsolved = [name for name in others if name in last or self._is_idle(name, trace, plans)]
        tape = trace.tape
        return Finding(plans, unsolved, in_loss, tape.muted_dropout, tape.reads_gradients, trace.repeat is not None)

    def follow(self, finding: Finding) -> None:
        """Set up `tasks`."""
        modules = named_modules(self._model)
        self.reads_gradients = finding.reads_gradients
        self.in_loss = set(map(self._model.get_parameter, finding.in_loss))
        if listed := ", ".join(f"`{name}`" for name in finding.unsolved):
            self.notes = (f"Heads with no loss on the first batch that RGC can solve keep their weights: {listed}.",)
        self._layers = {name: modules[name] for name in finding.plans}
        self._mute_dropout, self._must_repeat = finding.has_functional_dropout, finding.must_repeat
        owners: dict[nn.Module, Any] = {m.head: m for m in modules.values() if isinstance(m, MultiDepthClassifier)}
        for name, (task, wiring, (form, arguments)) in finding.plans.items():
            head = form(name, modules[name], *arguments)
            is_bias_frozen = head.weight in self._trainable and head.bias not in self._trainable
            if is_bias_frozen and head.bias is not None and not head.bias.any():
                head.bias = None  # it is held at zero, so the weight has to do without it
            if head.layer in owners and form is Head and head.bias is not None:
                self.tasks[name] = MultiDepth(task, owners[head.layer], head, wiring, self._options)
            else:
                self.tasks[name] = task(head, wiring, self._options)

    def read(self, batch: Any, index: int) -> Reading | None:
        first, self._first = self._first, None
        trace, labels = first[1:] if first and first[0] is batch else self._trace(batch, index)
        if trace.loss is None or not trace.counts:
            return None
        if irregular := [name for name in self.tasks if trace.counts[name] > 1]:
            raise _runs_often(irregular[0], trace)
        # With several losses there is no telling which of them the batch's labels are for.
        partners = next(iter(self.tasks.values())).wiring.partners
        labels = labels if all(name in partners or is_auxiliary(name) for name in self.tasks) else None
        calls = {name: trace.calls[name, 0] for name in self.tasks if (name, 0) in trace.calls}
        responses = {
            name: Response(trace, self.tasks[name].head, self.tasks[name].wiring, _for(labels, call.outputs))
            for name, call in calls.items()
        }
        return Reading(max(len(call.outputs) for call in calls.values()), responses, calls, trace)

    def _trace(self, batch: Any, index: int, trainable: set[Tensor] | None = None) -> tuple[Trace, Tensor | None]:
        batch = self._step.prepared(batch, index)
        labels = (self._options.get_labels or find_labels)(batch)
        if isinstance(labels, list | tuple) and any(isinstance(each, Mapping) and "boxes" in each for each in labels):
            raise HeadInitError(
                "The targets hold boxes, but the model trains no detector that RGC knows: Faster R-CNN, FCOS, "
                "RetinaNet or DETR. Define a DetectorAdapter for it. If it is a classifier, pass get_labels=."
            )
        is_index = isinstance(labels, Tensor) and not labels.is_floating_point() and labels.shape[1:].numel() == 1
        labels = labels.flatten().to(torch.int64, copy=True) if is_index else None
        return Trace(self._step, batch, index, self._layers, self._mute_dropout, self._must_repeat, trainable), labels

    def _is_idle(self, name: str, trace: Trace, plans: dict[str, Plan]) -> bool:
        """Return whether a layer that the loss does not read is an auxiliary head, or the user's and never ran."""
        weight, *solved = (Head(each, self._layers[each]).weight for each in (name, *plans))
        if is_auxiliary(name):
            return any(len(weight) == len(each) for each in solved)
        is_unused = name not in trace.counts and weight in self._trainable and not name.endswith("out_proj")
        return is_unused and not _share_an_owner(self._model, [name]) and not any(map(weight.equal, solved))

    def _check(self, trace: Trace, reached: list[str], plans: dict[str, Plan], coupled: dict[str, list[str]]) -> None:
        for given in self._options.head_names or [""]:
            if not any(is_within(name, given) for name in plans):
                layers = {name: layer for name, layer in self._layers.items() if is_within(name, given)}
                raise _explain_absence(trace, layers, [name for name in reached if name in layers], bool(given))
        for name, plan in plans.items():
            plan.form[0](name, self._layers[name], *plan.form[1]).check_writable(self._model)
            rivals = [other for other in coupled[name] if other in plans]
            is_named = len(rivals) <= len(self._options.head_names) or _share_an_owner(self._model, rivals)
            if unlike := [other for other in rivals if other not in plan.wiring.partners]:
                raise HeadInitError(
                    f"`{name}` and `{unlike[0]}` make one prediction, but from outputs of different shapes, as when "
                    "one runs on every token or position. Name one with head=."
                )
            if len(rivals) > 1 and not is_named:
                raise HeadInitError(
                    f"Several heads feed one loss: {' and '.join(f'`{each}`' for each in rivals)}. "
                    f'Name one with head="{rivals[0]}", or pass a list to solve each on its own input.'
                )


def find_labels(batch: Any) -> Any:
    """Return `batch[1]`, or the one entry of a mapping that is named like a label; None if there is neither."""
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return find_labels(batch[1]) if isinstance(batch[1], Mapping) else batch[1]
    keys = [key for key in LABEL_KEYS if key in batch] if isinstance(batch, Mapping) else []
    return batch[keys[0]] if len(keys) == 1 else None


def adapter_types(model: nn.Module) -> dict[str, type[DetectorAdapter]]:
    """Return the adapter that is registered for the nearest class of each module that has one, by the module's name."""
    found = {}
    for name, module in named_modules(model).items():
        for cls in reversed(type(module).__mro__):
            if adapter := ADAPTERS.get(cls) or ADAPTERS.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}"):
                found[name] = adapter
    return found


def raise_faults(faults: Counts) -> None:
    for message, count in faults.items():
        if count:
            raise HeadInitError(f"{int(count)} {message}")


def _candidates(model: nn.Module, names: list[str]) -> dict[str, nn.Module]:
    layers, modules = dict[str, nn.Module](), named_modules(model)
    for name in names or [""]:
        if name not in modules:
            ending = [other for other in modules if other.endswith(f".{name}")]
            close = ending or difflib.get_close_matches(name, modules, n=1)
            raise HeadInitError(f"The model has no module `{name}`." + (f' Try head="{close[0]}".' if close else ""))
        if not (found := layers_of(model, under=name)):
            where, hint = (f"`{name}`", "") if name else ("The model", " With timm, pass `num_classes`.")
            raise HeadInitError(f"{where} holds no Linear, Conv2d or cosine layer to use as a head.{hint}")
        layers |= found
    return layers


def _for(labels: Tensor | None, outputs: Tensor) -> Tensor | None:
    return send(labels, outputs.device) if labels is not None and len(labels) == len(outputs) else None


def _noise(like: Tensor) -> Tensor:
    noise = torch.randn(like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return send(noise, like.device).to(like.dtype)


def _differ(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() > 0.05 * first.norm())


def _are_coupled(trace: Trace, name: str, other: str) -> bool:
    """Return whether `other` is the head `name`, or one whose outputs change what the loss asks of that head."""
    own, theirs = trace.calls[name, 0].outputs, trace.calls[other, 0].outputs
    trials = ({(name, 0): torch.zeros_like(own), (other, 0): size * _noise(theirs)} for size in (0, 100))
    return other == name or _differ(*(trace.gradient((name, 0), outputs) for outputs in trials))


def _wiring(trace: Trace, head: Head, partners: list[str]) -> Wiring:
    call, links = trace.calls[head.name, 0], (list[Tensor](), list[Tensor]())
    for value, found in enumerate(links):
        trace.loss_at({(name, 0): torch.full_like(call.outputs, value) for name in partners}, found)
    # The upper quartile, because a margin changes the slope at one class, and a single logit may be paired with zero.
    slopes = [(one - zero).detach().nan_to_num().flatten() for zero, one in zip(*links, strict=True) if one.numel()]
    samples = (each[:4096].cpu().float() for each in slopes)  # `quantile` computes in float64, which MPS lacks
    gain = max((float(each.quantile(0.75, interpolation="lower")) for each in samples), default=0)
    is_penalised = not trace.parameters_reaching_loss().isdisjoint(head.layer.parameters())
    wiring = Wiring(tuple(dict.fromkeys(partners)), gain if gain > 0 else 1.0, False, call.inputs_train, is_penalised)
    if call.is_pooled:
        return wiring
    # If the loss reads only a weighted mean of a sample's positions, giving all of them that mean changes nothing.
    response, noise = Response(trace, head, wiring), head.by_position(_noise(call.outputs))
    trials = [(each, (each * response.pooling()).sum(1, keepdim=True)) for each in (noise / wiring.gain, 100 * noise)]
    return wiring._replace(pooled_after=not any(_differ(*map(response.at_positions, pair)) for pair in trials))


def _share_an_owner(model: nn.Module, names: list[str]) -> bool:
    """Return whether `names` lie in one library's model, whose several heads make one prediction."""
    return any(
        any(cls.__module__.startswith(("timm.", "torchvision.", "transformers.")) for cls in type(module).__mro__)
        and all(is_within(name, owner) for name in names)
        for owner, module in named_modules(model).items()
    )


def _runs_often(name: str, trace: Trace) -> HeadInitError:
    return HeadInitError(
        f"The head `{name}` runs {trace.counts[name]} times on one batch. Pass {_FORWARD} that calls it once."
    )


def _explain_absence(trace: Trace, layers: dict[str, nn.Module], reached: list[str], is_named: bool) -> HeadInitError:
    *_, last = layers
    unused = "" if last in trace.counts else f"`{last}` was never called, so its input cannot be captured. "
    if not reached:
        return HeadInitError(
            f"{unused or f'The output of `{last}` does not reach the loss. '}Name the head with head=."
        )
    if trace.counts[name := reached[-1]] > 1:
        return _runs_often(name, trace)
    if has_softmax_on_part(Response(trace, Head(name, layers[name]), Wiring((name,)))):
        return HeadInitError(f"`{name}` cannot be solved. {SEVERAL_TASKS}")
    products = [each for each in trace.names_after((name, 0)) if each.startswith(_PRODUCTS)]
    if products and not is_named:
        return HeadInitError(
            f"{unused}The head is a {products[-1]} after `{name}`, in a module or with a bare weight that RGC cannot "
            "solve. Make it a Linear, a Conv2d, or a module of its own around one weight matrix."
        )
    where = "" if trace.calls[name, 0].is_pooled else " On every token or position, only classification is solved."
    return HeadInitError(
        f"{unused}The outputs of `{name}` are not used as logits or as a regression's predictions: they go through "
        f"{', '.join(trace.names_after((name, 0))[:8]) or 'a function that cannot be followed'}.{where} If they are "
        f"meant as such, take out what stands between them and the loss, or pass {_FORWARD}."
    )
