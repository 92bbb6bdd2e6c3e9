"""What each arm changes in the settings of `fit`."""

from rgc_lightning.runs.settings import PRESETS, Settings

BASELINE = "rand"

ARMS: dict[str, Settings] = {
    "rand": PRESETS["rand"],
    "rgc": {"init": "rgc", "model.head_lr_multiplier": None},
    "paper": PRESETS["paper"],
    "probe": PRESETS["rand"] | {"model.freeze_backbone": True},
}
TITLES = {"rand": "RAND", "rgc": "RGC", "paper": "RGC (paper)", "probe": "Linear probe"}


def arm_name(arm: str, lr: float | None) -> str:
    """Return what an arm's runs at one learning rate are called, in folders and in W&B."""
    return arm if lr is None else f"{arm}-lr{lr:g}"
