"""What each arm changes in the settings of `fit`."""

from typing import Any

BASELINE = "rand"

ARMS: dict[str, dict[str, Any]] = {
    "rand": {"init": "rand", "model": {"head_lr_multiplier": 10.0}},
    "rgc": {"init": "rgc", "model": {"head_lr_multiplier": None}},
    "paper": {
        "init": "rgc",
        "model": {"head_lr_multiplier": 1.0},
        "rgc": {
            "ridge": 0.1,
            "calibration": "pretrained",
            "priors": "uniform",
            "norm_stats": "running",
            "max_samples": None,
        },
    },
    "probe": {"init": "rand", "model": {"freeze_backbone": True, "head_lr_multiplier": 10.0}},
}
TITLES = {"rand": "RAND", "rgc": "RGC", "paper": "RGC (paper)", "probe": "Linear probe"}


def arm_name(arm: str, lr: float | None) -> str:
    """Return what an arm's runs at one learning rate are called, in folders and in W&B."""
    return arm if lr is None else f"{arm}-lr{lr:g}"
