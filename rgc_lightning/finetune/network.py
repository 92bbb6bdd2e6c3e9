"""Build the classifier's timm network."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from rgc_lightning.layers.gated_softmax import GatedSoftmax
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.training.checkpoints import read_checkpoint

_LARGEST_UNFUSED_SIZE = 256  # plain attention keeps its maps, whose memory grows as the fourth power of the side


def create_network(
    backbone: str, pretrained: bool, weights: str | None, arguments: dict[str, Any], multi_depth: bool = False
) -> nn.Module:
    def finish(network: nn.Module) -> nn.Module:
        network = network.to(memory_format=torch.channels_last)
        with torch.random.fork_rng([]):  # one seed gives the same batches and crops with either head
            return MultiDepthClassifier(network, arguments["num_classes"]) if multi_depth else network

    if weights is None:
        return finish(timm.create_model(backbone, pretrained=pretrained, **arguments))
    return _from_file(backbone, Path(weights).expanduser(), arguments, finish)


def _from_file(backbone: str, path: Path, arguments: dict[str, Any], finish: Callable[[Any], nn.Module]) -> nn.Module:
    """Load through timm, which adapts position embeddings and drops the old head, and check that all else was found."""
    if path.is_dir():
        raise IsADirectoryError(f"The weights {path} are a folder. Name a file, such as {path / 'best.ckpt'}.")
    if not path.is_file():
        raise FileNotFoundError(f"The weights file {path} does not exist.")
    # timm loads non-strictly once the head differs. A weight that it left alone is still the one that this seed draws.
    torch.rand(())  # so that an untrained backbone, saved by a run with the same seed, is not drawn again
    with torch.random.fork_rng([]):
        untrained = timm.create_model(backbone, **arguments)
    fresh = untrained.state_dict()
    source: dict[str, Any] = {"file": str(path), "custom_load": path.suffix == ".npz"}
    if path.suffix == ".ckpt":
        saved = read_checkpoint(path)["state_dict"]
        inner = {name.partition(".")[2]: value for name, value in saved.items()}  # without the module's own attribute
        if "center" in inner and "scale" in inner:  # of a MultiDepthClassifier
            inner = {
                name.removeprefix("backbone."): each for name, each in inner.items() if name.startswith("backbone.")
            }
        # With as many classes as it was pretrained on, timm would keep the old head, whatever their names.
        heads = tuple(f"{name}." for name in head_names(untrained))
        inner |= {name: value for name, value in fresh.items() if name.startswith(heads)}
        source = {"state_dict": inner, "custom_load": False}

    loaded = timm.create_model(backbone, pretrained=True, pretrained_cfg_overlay=source, **arguments)
    network = finish(loaded)
    head = head_parameters(network)
    missing = [
        name
        for name, value in loaded.named_parameters()
        if value.ndim > 1 and value not in head and value.std() > 0 and torch.equal(value, fresh[name])
    ]
    if missing:
        raise ValueError(
            f"{path} does not hold {backbone}'s weights: {len(missing)} are missing, such as {missing[0]}."
        )
    return network


def head_names(network: Any) -> list[str]:
    names = network.pretrained_cfg["classifier"]
    return [names] if isinstance(names, str) else list(names)


def head_parameters(network: nn.Module) -> set[nn.Parameter]:
    return {parameter for name in head_names(network) for parameter in network.get_submodule(name).parameters()}


def install_gated_head(network: nn.Module, hidden: int, factors: int | None) -> None:
    for name in head_names(network):
        linear = network.get_submodule(name)
        if not isinstance(linear, nn.Linear):
            raise ValueError(f"A gated head replaces a Linear one, but `{name}` is a {type(linear).__name__}.")
        network.set_submodule(name, GatedSoftmax(linear.in_features, linear.out_features, hidden, factors))


def unfuse_attention(network: nn.Module, image_size: int) -> None:
    """Switch timm's attention layers to plain products, which train half again as fast in bf16 on a CPU."""
    if image_size <= _LARGEST_UNFUSED_SIZE:
        for module in network.modules():
            if hasattr(module, "fused_attn"):
                vars(module)["fused_attn"] = False
