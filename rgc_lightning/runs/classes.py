"""The classes that a command line names, which must be known before its parser can be built."""

import argparse
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rgc_lightning.training.module import FineTuneModule

SECTIONS = ("model", "data")


def read_ahead(args: Sequence[str]) -> dict[str, str]:
    """Return those of "ckpt_path", "root" (of the runs), "model" and "data" (their classes) that `args` give."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--trainer.default_root_dir", dest="root")
    for flag in ("--ckpt_path", "--model", "--data"):
        parser.add_argument(flag)
    flags = vars(parser.parse_known_args(args)[0])
    layers = []
    for source in flags.pop("config"):
        config = yaml.safe_load(source if source.startswith("{") else Path(source).read_bytes()) or {}
        if not isinstance(config, dict):
            raise ValueError(f"The config {source} is not a mapping of settings.")
        root = (config.get("trainer") or {}).get("default_root_dir")
        layers.append({"ckpt_path": config.get("ckpt_path"), "root": root, **named_in(config)})
    return {key: value for layer in [*layers, flags] for key, value in layer.items() if value}


def named_in(config: dict[str, Any]) -> dict[str, str]:
    """Return the class of each section for which `config` names one."""
    sections = {key: config.get(key) or {} for key in SECTIONS}
    names = {key: each if isinstance(each, str) else each.get("class_path") for key, each in sections.items()}
    return {key: name for key, name in names.items() if name}


def arguments_of(section: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments in a section of a config, whether or not it names its class."""
    return section.get("init_args", section)


def resolve(name: str | None) -> Any:
    """Return the class with this import path, or the built-in model of this name. The parser reports a wrong name."""
    built_in = {cls.__name__: cls for cls in FineTuneModule.__subclasses__()}
    try:
        return name and (built_in.get(name) or pkgutil.resolve_name(name))
    except (ImportError, AttributeError, ValueError):
        return None
