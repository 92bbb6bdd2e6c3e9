"""Settings as plain data: one value for each flag's name, such as {"model.lr": 0.001, "init": "rgc"}.

Layers of settings merge with `|`. A section's class, where one is named, is under "model.class_path" or
"data.class_path".
"""

from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]

SECTIONS = ("trainer", "model", "data", "rgc")
DEFAULT_ROOT = "runs"
DEFAULT_PROJECT = "rgc-lightning"
SOLVE_BACKBONE = "vit_small_patch14_dinov2"
PRESETS: dict[str, Settings] = {
    "rand": {"init": "rand", "model.head_lr_multiplier": 10.0},
    "paper": {
        "init": "rgc",
        "model.head_lr_multiplier": 1.0,
        "model.rebase_bn": False,
        "model.solve_again": False,
        "rgc.ridge": 0.1,
        "rgc.calibration": "pretrained",
        "rgc.priors": "uniform",
        "rgc.norm_stats": "running",
        "rgc.max_samples": None,
    },
    "solve": {
        "init": "rgc",
        "model.multi_depth": True,
        "trainer.max_epochs": 0,
        "rgc.norm_stats": "running",
    },
}


def flatten(config: Mapping[str, Any]) -> Settings:
    """Return the settings in `config`, which is nested as config.yaml is, or already flat."""
    settings = {}
    for key, value in config.items():
        if key not in SECTIONS:
            settings[key] = value
        elif isinstance(value, Mapping):
            members = {**value, **(value.get("init_args") or {})}
            settings |= {f"{key}.{name}": each for name, each in members.items() if name != "init_args"}
        elif value:
            settings[f"{key}.class_path"] = value
    return settings


def nest(settings: Settings) -> dict[str, Any]:
    """Return `settings` as config.yaml holds them."""
    config: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if not name:
            config[key] = value
        elif f"{section}.class_path" in settings and name not in ("class_path", "dict_kwargs"):
            config.setdefault(section, {}).setdefault("init_args", {})[name] = value
        else:
            config.setdefault(section, {})[name] = value
    return config


def preset(name: str | None) -> Settings:
    if name is not None and name not in PRESETS:
        raise ValueError(f"There is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
    return PRESETS[name] if name else {}
