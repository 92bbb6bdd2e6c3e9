"""From the command line of `fit`, and of the commands that share its flags, to settings."""

import difflib
import json
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rgc_lightning.cli.help import ConciseHelp
from rgc_lightning.cli.signatures import stub_class
from rgc_lightning.cli.startup import import_libraries
from rgc_lightning.runs.schema import BUILT_IN, Classes, choose_classes, create_parser, named_class, settings_of
from rgc_lightning.runs.settings import SECTIONS, Settings, flatten, nest, preset

_DESCRIPTION = "Every Trainer argument is a --trainer.NAME flag; --print_config lists them all."
# A checkpoint names its own classes, but reading it takes torch.
_ANY_BUILT_IN = [
    {"model.class_path": "ObjectDetector"},
    {"model.class_path": "GatedSoftmaxClassifier", "data.class_path": "PixelDataModule"},
]


def parse(command: str, args: Sequence[str], classes: Classes, defaults: Settings | None = None) -> Settings:
    """Return the settings that `args` give, over `defaults` and over those of the checkpoint that they name."""
    flags, typed, args = _scan(args)
    _answer_without_torch(command, flags, typed, classes)
    import_libraries(announce="print_config" not in flags)
    from rgc_lightning.runs.resume import Origin

    # The classes have to be known before the parser can be built, and before any of their arguments is read.
    base = (defaults or {}) | Origin(typed, command, classes).defaults
    named = {key: name for key, name in typed.items() if key.endswith(".class_path")}
    base = {key: name for key, name in named.items() if named_class(typed, key.split(".")[0])} | base
    parser = create_parser(base | named, classes)
    parsed = parser.parse_args([*_as_config(base), *args], defaults="print_config" in flags)
    return settings_of(parser, parsed)


def _scan(args: Sequence[str]) -> tuple[list[str], Settings, list[str]]:
    """Return the flags' names, the values that flags and configs give as text, and `args` with presets written out."""
    flags, expanded = [], []
    typed: Settings = {}
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        flag, is_joined, value = arg.partition("=")
        flag, value = {"-c": "--config", "-h": "--help"}.get(flag, flag), value if is_joined else following
        if flag.startswith("--"):
            flags.append(flag[2:])
            layer = flatten(_load_config(value) if flag == "--config" else {flag[2:]: value})
            typed |= {key: each for key, each in layer.items() if each}
            expanded += _as_config(preset(layer.get("preset")))  # in its place, so that it overrides earlier configs
        expanded.append(arg)
    return flags, typed, expanded


def _load_config(source: str) -> dict[str, Any]:
    config = yaml.safe_load(source if source.startswith("{") else Path(source).read_bytes()) or {}
    if not isinstance(config, dict):
        raise ValueError(f"The config {source} is not a mapping of settings.")
    return config


def _as_config(settings: Settings) -> list[str]:
    return ["--config", json.dumps(nest(settings), ensure_ascii=False)] if settings else []


def _answer_without_torch(command: str, flags: list[str], typed: Settings, classes: Classes) -> None:
    """Print the help, or refuse a mistyped flag."""

    def resolve(path: str) -> Any:
        is_ours = path.startswith(("rgc_lightning.", "lightning."))
        return stub_class(path) if is_ours else pkgutil.resolve_name(path)

    def parser_for(settings: Settings) -> Any:
        options = {"prog": f"rgc-lightning {command}", "description": _DESCRIPTION, "formatter_class": ConciseHelp}
        return create_parser({}, choose_classes(settings, classes, resolve), resolve, **options)

    if "help" in flags:
        parser_for(typed).parse_args(["--help"])
    names = [typed.get(f"{section}.class_path") for section in ("model", "data")]
    if any(name and name not in (*BUILT_IN, *BUILT_IN.values()) for name in names):
        return  # a class of the user's own has to be imported
    candidates = _ANY_BUILT_IN if "ckpt_path" in typed and not any(names) else []
    known = {"print_config", *SECTIONS}.union(
        *(parser_for(each).get_defaults().keys() for each in [typed, *candidates])
    )
    for flag in flags:
        name = ".".join(flag.rstrip("+").replace(".init_args", "").split(".")[:2])
        if name not in known and not name.endswith((".help", ".class_path", ".dict_kwargs")):
            close = " or --".join(difflib.get_close_matches(name, sorted(known), n=2, cutoff=0.5))
            raise ValueError(f"There is no flag --{flag}." + (f" Did you mean --{close}?" if close else ""))
