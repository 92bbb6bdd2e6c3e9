"""Weights to start from that are in a local file."""

from pathlib import Path
from typing import Any

from rgc_lightning.detection.networks.family import Blueprint, State
from rgc_lightning.training.checkpoints import read_checkpoint, read_tensors


def is_earlier_run(weights: str) -> bool:
    return weights.endswith(".ckpt")


def read_earlier_run(weights: str, blueprint: Blueprint) -> tuple[State, dict[str, Any]]:
    """Return the network's weights in an `ObjectDetector`'s checkpoint, and its `network_args`."""
    checkpoint = read_checkpoint(Path(weights).expanduser())
    saved = checkpoint.get("hyper_parameters", {})
    if "architecture" not in saved:
        raise ValueError(f"{weights} is not the checkpoint of an ObjectDetector.")
    for name in ("architecture", "backbone", "fpn_channels"):
        if saved[name] != getattr(blueprint, name):
            raise ValueError(f"{weights} has {name}={saved[name]!r}. Pass the same --model.{name} to start from it.")
    state = {name.removeprefix("network."): value for name, value in checkpoint["state_dict"].items()}
    return state, saved["network_args"]


def read_state_dict(weights: str) -> State:
    state = read_tensors(Path(weights).expanduser())
    if not isinstance(state, dict):
        raise ValueError(f"{weights} holds a {type(state).__name__}, not a state dict.")
    return state
