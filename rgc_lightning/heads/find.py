"""Which layers are the head. It goes by what runs and reaches the loss, not by names or by order of definition."""

import difflib

from torch import Tensor, nn

from rgc_lightning.capture.errors import HeadInitError, SkippedBatch
from rgc_lightning.heads.labels import check_range, read_pull
from rgc_lightning.heads.layers import (
    Layer,
    check_writable,
    classes_of,
    is_auxiliary,
    is_within,
    layers_of,
    named_modules,
    outputs_of,
)
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.trace import Batch, Runner, Trace, trace_to_layers, trace_to_loss


def find_heads(model: nn.Module, runner: Runner, batch: Batch, options: Options) -> list[str]:
    """Return the names of the head layers, auxiliary ones last."""
    layers, labels = _candidates(model, options.head_names), batch.labels
    if runner.loss == "unusable":
        trace = Trace()
        heads = _last_to_run(model, runner, batch, layers, trace)
        heads = [name for name in trace.features if name in heads or name in options.head_names]
    else:
        trace = trace_to_loss(runner, batch, layers, options.ignore_index)
        if not trace.has_loss:
            raise SkippedBatch(
                "`training_step` gave no loss on any of the first batches, so the head cannot be found. Pass forward=, "
                "a function from the module and a batch to logits."
            )
        heads = [name for name, found in trace.gradients.items() if _acts_as_logits(found, labels, runner)]
    if not heads:
        raise _explain_absence(trace, layers, labels, options)
    if sum(not is_auxiliary(name) for name in heads) > max(1, len(options.head_names)) and not _share_an_owner(
        model, heads
    ):
        raise HeadInitError(
            f"Found {len(heads)} candidate heads, {' and '.join(f'`{name}`' for name in heads)}. "
            f'Name one with head="{heads[0]}", or pass a list to solve each on its own input.'
        )
    for name in list(trace.calls)[list(trace.calls).index(heads[-1]) :]:
        # Such as VOLO's token head, whose logits are added to the class head's.
        rivals_head = outputs_of(layers[name]) == outputs_of(layers[heads[-1]]) and name not in trace.features
        if rivals_head and _share_an_owner(model, [heads[-1], name]):
            raise _per_token(name)
    for name in heads:
        check_writable(model, name, layers[name])
        if trace.calls[name] > 1:
            raise HeadInitError(
                f"The head `{name}` runs {trace.calls[name]} times on one batch, so its rows cannot be paired with the "
                "labels. Pass forward=, a function from the model and a batch to logits that calls it once."
            )
    return sorted(heads, key=is_auxiliary)


def _candidates(model: nn.Module, names: list[str]) -> dict[str, Layer]:
    layers = {} if names else layers_of(model)
    for name in names:
        modules = named_modules(model)
        if name not in modules:
            ending = [other for other in modules if other.endswith(f".{name}")]
            close = ending or difflib.get_close_matches(name, modules, n=1)
            raise HeadInitError(f"The model has no module `{name}`." + (f' Try head="{close[0]}".' if close else ""))
        layers |= layers_of(model, under=name)
    if not layers:
        where = f"`{names[0]}`" if names else "The model"
        raise HeadInitError(f"{where} holds no Linear or 1x1 Conv2d to use as a head. With timm, pass `num_classes`.")
    return layers


def _acts_as_logits(gradient: Tensor, labels: Tensor, runner: Runner) -> bool:
    """Return whether the loss pulls most rows towards their class. On a hidden layer it pulls every which way."""
    if len(gradient) != len(labels):
        return False
    classes, pulls, _ = read_pull(gradient)
    explained = classes == labels.to(classes.device)
    if runner.loss == "real":
        explained |= pulls <= 2  # the step may mix or renumber the labels
    return bool(2 * (explained & (pulls > 0)).sum() > (pulls > 0).sum())


def _last_to_run(model: nn.Module, runner: Runner, batch: Batch, layers: dict[str, Layer], trace: Trace) -> list[str]:
    """Return the last layer to run and its sibling heads, in a step that is allowed to fail after them."""
    try:
        trace_to_layers(runner, batch, layers, trace)
    except Exception:
        if [name for name in layers if not is_auxiliary(name)][-1:] != list(trace.calls)[-1:]:
            raise
    last = list(trace.calls)[-1:]
    return [
        name
        for name in trace.features
        if name in last
        or (
            outputs_of(layers[name]) == outputs_of(layers[last[0]])
            and ("head" in name or "classifier" in name)
            and _share_an_owner(model, [name, *last])
        )
    ]


def _share_an_owner(model: nn.Module, names: list[str]) -> bool:
    """Return whether `names` lie in one timm or Hugging Face model, whose several heads make one prediction."""
    return any(
        (hasattr(module, "pretrained_cfg") or hasattr(module, "config_class"))
        and all(is_within(name, owner) for name in names)
        for owner, module in named_modules(model).items()
    )


def _per_token(name: str) -> HeadInitError:
    return HeadInitError(
        f"`{name}` runs on every token or position, and a head needs one feature row a sample. Pool the features "
        "before it, or name another layer with head=."
    )


def _explain_absence(trace: Trace, layers: dict[str, Layer], labels: Tensor, options: Options) -> HeadInitError:
    if not trace.calls:
        return HeadInitError(
            f"`{list(layers)[-1]}` was never called, so its input cannot be captured. Call the layer itself rather "
            "than using its weight, or name the layer that does run with head=."
        )
    last = list(trace.calls)[-1]
    if last not in trace.features:
        return _per_token(last)
    if len(trace.features[last]) != len(labels):
        return HeadInitError(
            f"`{last}` saw {len(trace.features[last])} rows for {len(labels)} labels. Pass get_labels=, a function "
            "from a batch to one class index for each of those rows."
        )
    if last == list(layers)[-1]:
        check_range(labels, classes_of(layers[last]), options.ignore_index)
    unused = "" if list(layers)[-1] in trace.calls else f" `{list(layers)[-1]}` was never called."
    return HeadInitError(
        f"The output of `{last}`, the last layer to run, is not used as logits for the batch's labels.{unused} Name "
        "the head with head=, or pass forward=, a function from the model and a batch to logits."
    )
