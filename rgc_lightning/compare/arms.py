"""The arms of a study: what each one changes in the settings of `fit`, and which learning rates it tries."""

from collections.abc import Sequence
from typing import NamedTuple

from rgc_lightning.runs.settings import PRESETS, Settings

BASELINE = "rand"
LR, MULTIPLIER, MULTI_DEPTH = "model.lr", "model.head_lr_multiplier", "model.multi_depth"


class Arm(NamedTuple):
    title: str
    settings: Settings
    # Pairs of a factor on the default learning rate and a head multiplier, where None is the model's own. The first
    # multiplier also goes with `--lrs`.
    grid: Sequence[tuple[float, float | None]]


# A random head does best at 10 to 100 times a rate that is the default or lower. A solved head does best at the default
# rate, or at a lower one in short runs.
ARMS = {
    "rand": Arm("RAND", PRESETS["rand"], ((1, 10), (0.5, 100), (0.25, 30))),
    "rgc": Arm("RGC", {"init": "rgc"}, ((1, None), (0.25, 2), (0.5, 20))),
    "multi_depth": Arm("RGC (multi-depth)", {"init": "rgc", MULTI_DEPTH: True}, ((1, None), (0.5, 2), (0.25, 4))),
    "paper": Arm("RGC (paper)", PRESETS["paper"], ((1, 1), (0.5, 1), (0.25, 1))),
    "probe": Arm("Linear probe", {"init": "rand", "model.freeze_backbone": True}, ((1, 10), (2, 30), (0.5, 4))),
}


class Trial(NamedTuple):
    """One learning rate and head multiplier of an arm. None leaves the choice to the user's flag or the model."""

    name: str  # in folders and in W&B
    lr: float | None
    multiplier: float | None


def list_trials(name: str, arm: Arm, default_lr: float | None, lrs: Sequence[float]) -> list[Trial]:
    """Return an arm's trials: one for each of `lrs`, or else its grid. Without `default_lr` the rate stays fixed."""
    pairs: list[tuple[float | None, float | None]] = [(lr, arm.grid[0][1]) for lr in lrs]
    pairs = pairs or [(default_lr and default_lr * factor, multiplier) for factor, multiplier in arm.grid]
    varies = len({multiplier for _, multiplier in pairs}) > 1
    trials = []
    for lr, multiplier in dict.fromkeys(pairs):
        suffix = ("" if lr is None else f"-lr{lr:g}") + (f"-head{multiplier:g}" if varies and multiplier else "")
        trials.append(Trial(name + suffix, lr, multiplier))
    return trials
