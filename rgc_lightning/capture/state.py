"""A model's state during the feature pass: its modes, how it is restored, and how it is changed atomically."""

import random
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import Dataset

from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.devices import float64_device, is_host, send

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers"}
_CONTAINERS = (list, deque, set, dict)
_PLAIN = (*_CONTAINERS, tuple, Tensor, np.ndarray, int, float, str, type(None))
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Past these sizes, an attribute is data rather than a counter or a metric's state.
_LONGEST_SEARCHED, _LARGEST_COPIED = 256, 2**24
_MOST_FROZEN_COPIED = 2**28
_REGULARISER = re.compile("drop|stochasticdepth|mixup|cutmix", re.IGNORECASE)
_HAS_OWN_DROPOUT = (nn.MultiheadAttention, nn.RNNBase, nn.RReLU)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def fingerprint(collection: Any) -> str:
    """Return a text that tells collections of tensors apart by their values, with one wait for each device."""
    sums: dict[torch.device, list[Tensor]] = defaultdict(list)

    def add(tensor: Tensor) -> None:
        sums[tensor.device].append(tensor.detach().sum(dtype=torch.float32))

    apply_to_collection(collection, Tensor, add, allow_frozen=True)
    return repr([torch.stack(each).tolist() for each in sums.values()])


def parts_of(roots: Iterable[Any], enters: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield `roots` and what they hold, once each, looking inside short containers and the objects `enters` accepts."""
    pending, seen = list(roots), set()
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, (*_CONTAINERS, tuple)):
            if len(part) <= _LONGEST_SEARCHED:
                pending += dict.values(part) if isinstance(part, dict) else part
        elif isinstance(getattr(part, "__dict__", None), dict) and enters(part):
            pending += [value for name, value in vars(part).items() if name not in _MODULE_INTERNALS]


def parts_of_data(*roots: Any) -> Iterator[Any]:
    """Yield what data sets and collate functions hold, through the data sets and transforms that they wrap."""
    return parts_of(roots, lambda part: isinstance(part, Dataset) or callable(part))


@contextmanager
def restoring(parts: Iterable[Any]) -> Iterator[None]:
    """On exit, put back the contents of the containers, tensors and random generators among `parts`."""
    with ExitStack() as stack:
        for part in parts:
            if isinstance(part, _CONTAINERS):
                stack.callback(_refill, part, dict(part) if isinstance(part, dict) else list(part))
            elif isinstance(part, Tensor):
                # Expanded and inference tensors refuse writes, and so cannot change.
                if not part.is_inference() and part.layout == torch.strided and 0 not in part.stride():
                    stack.callback(_rewrite, part, part.detach().clone())
            elif isinstance(part, np.random.Generator):
                stack.callback(setattr, part.bit_generator, "state", part.bit_generator.state)
            elif isinstance(part, torch.Generator | np.random.RandomState):
                stack.callback(partial(part.set_state, part.get_state()))  # type: ignore[arg-type]
            elif type(part) is random.Random:
                stack.callback(part.setstate, part.getstate())
        yield


def saved_randomness(device: torch.device) -> Callable[[], None]:
    """Return a function that rewinds Python's, NumPy's and torch's global generators to where they are now."""
    setters: list[Any] = [random.setstate, np.random.set_state, torch.set_rng_state]
    states: list[Any] = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    if not is_host(device):
        backend = torch.get_device_module(device)
        setters.append(partial(backend.set_rng_state, device=device))
        states.append(backend.get_rng_state(device))

    def rewind() -> None:
        for setter, state in zip(setters, states, strict=True):
            setter(state)

    return rewind


@contextmanager
def isolated_randomness(device: torch.device, *loaders: Any) -> Iterator[None]:
    """On exit, rewind the global generators, and any that the data sets and collate functions of `loaders` own."""
    data = [getattr(loader, part, None) for loader in loaders for part in ("dataset", "collate_fn")]
    with restoring(part for part in parts_of_data(*data) if isinstance(part, _GENERATORS)), ExitStack() as stack:
        stack.callback(saved_randomness(device))
        yield


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly, then undo what running it did.

    Restored are every module's attributes (modes and metric states among them) with the containers, meters and
    generators in them, the buffers, `requires_grad`, and frozen parameters, which a step may update as a momentum
    teacher's.
    """

    def holds_state(part: Any) -> bool:
        is_meter = not callable(part) and all(isinstance(value, _PLAIN) for value in vars(part).values())
        return isinstance(part, nn.Module) or is_meter

    state: list[Any] = list(model.buffers())
    for part in parts_of(model.modules(), holds_state):
        if isinstance(part, (*_CONTAINERS, *_GENERATORS)):
            state.append(part)
        elif isinstance(part, Tensor):
            state += [part] if part.numel() <= _LARGEST_COPIED and not isinstance(part, nn.Parameter) else []
        elif isinstance(getattr(part, "__dict__", None), dict) and holds_state(part):
            state.append(vars(part))
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    state += frozen if sum(parameter.numel() for parameter in frozen) <= _MOST_FROZEN_COPIED else []

    with restoring({id(part): part for part in state}.values()), ExitStack() as stack:
        # Compiled graphs ignore hooks added later. Asking for the stance imports the compiler, which takes seconds.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        yield


def training_norms(model: nn.Module) -> list[Any]:
    """Return the norm layers that hold running statistics but, in their present mode, use each batch's."""
    return [
        module
        for module in model.modules()
        if module.training and getattr(module, "running_mean", None) is not None and hasattr(module, "momentum")
    ]


@contextmanager
def pass_modes(model: nn.Module, batch_statistics: bool, dropout: bool) -> Iterator["RunningStatistics"]:
    """Leave `model` in its training modes, but switch off batch statistics and dropout unless they are asked for.

    The flags are set directly, because modules override `train` with side effects.
    """
    norms = training_norms(model)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            is_named = _REGULARISER.search(type(module).__name__) and next(module.parameters(), None) is None
            if (is_named or isinstance(module, _HAS_OWN_DROPOUT)) and not dropout:
                module.training = False
        for norm in norms:
            stack.callback(setattr, norm, "momentum", norm.momentum)
            norm.training, norm.momentum = batch_statistics, 1.0  # the buffers then hold the last batch's statistics
        yield RunningStatistics(norms if batch_statistics else [], device_of(model))


class RunningStatistics:
    """Averages the batch statistics of `norms` over the pass, so that validation agrees with the solved head."""

    def __init__(self, norms: list[Any], device: torch.device) -> None:
        self.norms = norms
        self._buffers = [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]
        self._sizes = [len(buffer) for buffer in self._buffers]
        self._total = torch.zeros(sum(self._sizes), dtype=torch.float64, device=float64_device(device))

    def add_last_batch(self, samples: int) -> None:
        if self._buffers:
            self._total.add_(torch.cat(self._buffers).to(self._total.device), alpha=samples)

    def averages(self, samples: int, ranks: Ranks) -> dict[Tensor, Tensor]:
        """Return each buffer's new value, given the number of `samples` that all ranks have added."""
        averages = (ranks.sum(self._total) / samples).split(self._sizes)
        return {buffer: value.to(buffer.dtype) for buffer, value in zip(self._buffers, averages, strict=True)}


@contextmanager
def patched_method(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Monkeypatch the method `name` of the instance `owner` for the duration of the block."""
    attributes = vars(owner)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = replacement
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            if container.get(key, container) is not value:
                container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _rewrite(tensor: Tensor, value: Tensor) -> None:
    tensor.data = tensor.data.copy_(value) if tensor.shape == value.shape else value


class Change:
    """New values for some of a model's tensors. They are copied in, so optimisers keep their parameters.

    `after_writing` brings up to date whatever a module has derived from those tensors.
    """

    def __init__(self, values: dict[Tensor, Tensor], after_writing: Iterable[Callable[[], None]] = ()) -> None:
        self.values, self._after_writing = values, list(after_writing)
        self._previous = {tensor: tensor.detach().clone() for tensor in values}

    def apply(self) -> None:
        """Write every value, or none."""
        try:
            self._write(self.values)
        except BaseException:
            self.revert()
            raise

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.apply()
        try:
            yield
        finally:
            self.revert()

    def revert(self) -> None:
        self._write(self._previous)

    def withdraw(self) -> None:
        """Revert the tensors that still hold their new values, sparing any that someone has written since."""
        untouched = [tensor for tensor, value in self.values.items() if torch.equal(tensor, value.to(tensor))]
        self._write({tensor: self._previous[tensor] for tensor in untouched})

    @torch.no_grad()
    def _write(self, values: dict[Tensor, Tensor]) -> None:
        for tensor, value in values.items():
            tensor.copy_(send(value, tensor.device))
        for update in self._after_writing:
            update()
