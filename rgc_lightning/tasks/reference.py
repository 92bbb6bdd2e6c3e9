"""The pretrained head that the paper's calibration matches."""

import torch
from torch import nn

from rgc_lightning.capture.layers import Head, is_within, layers_of, named_modules
from rgc_lightning.errors import HeadInitError
from rgc_lightning.gaussian import LinearHead

_REMEDY = 'Pass reference=, the layer that the head replaced, or use calibration="auto".'


def reference_heads(model: nn.Module, heads: dict[str, Head], reference: nn.Module | None) -> dict[str, LinearHead]:
    """Return the reference for each of `heads`: the user's, or else the checkpoint's own, which timm has dropped."""
    if reference is None:
        originals = _reload_classifiers(model, next(iter(heads)))
    else:
        originals = list(layers_of(reference).values())[-1:]
    if len(originals) != len(heads):
        originals = originals[:1] * len(heads)
    if not originals:
        raise HeadInitError(f'calibration="pretrained" found no pretrained head to match. {_REMEDY}')
    references = {name: Head(name, original).read() for name, original in zip(heads, originals, strict=True)}
    for name, (weight, bias) in references.items():
        if weight.shape[1] != heads[name].num_features:
            raise HeadInitError(
                f"The reference head has {weight.shape[1]} features, but `{name}` has "
                f"{heads[name].num_features}. {_REMEDY}"
            )
        if len(weight) == 1:  # a single logit stands for two classes
            references[name] = LinearHead(*(torch.cat([-part, part]) / 2 for part in (weight, bias)))
    return references


def _reload_classifiers(model: nn.Module, head: str) -> list[nn.Module]:
    found = {name: getattr(module, "pretrained_cfg", None) for name, module in named_modules(model).items()}
    owners = {name: config for name, config in found.items() if config}
    configs = [config for name, config in owners.items() if is_within(head, name) or len(owners) == 1]
    if not configs or not configs[-1].get("num_classes"):
        return []
    import timm

    config = configs[-1]
    original = timm.create_model(config["architecture"], pretrained=True, pretrained_cfg=config)
    names = [config["classifier"]] if isinstance(config["classifier"], str) else config["classifier"]
    return [layer for name in names for layer in layers_of(original, under=name).values()]
