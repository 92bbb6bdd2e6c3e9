"""study.json: what a study began with, so that it can be continued. Only this module reads it."""

import inspect
import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from rgc_lightning.callback import RGCHeadInit
from rgc_lightning.compare.arms import ARMS, BASELINE, MULTIPLIER, Arm
from rgc_lightning.images import format_1
from rgc_lightning.output.generated import STUDY_FILE
from rgc_lightning.runs.folder import score_of, write_json
from rgc_lightning.runs.run import Run
from rgc_lightning.runs.settings import SECTIONS, Settings, flatten
from rgc_lightning.training.checkpoints import FORMAT_VERSION

_INCIDENTAL = {"root", "images", "cache_dir", "cache_gb", "enable_progress_bar", "default_root_dir", "logger"}
# Release 0.1 solved a detector's classification layer alone. DETR's box layer is never solved.
_CLASS_LAYERS = {
    "faster_rcnn": "network.roi_heads.box_predictor.cls_score",
    "fcos": "network.head.classification_head.cls_logits",
    "retinanet": "network.head.classification_head.cls_logits",
}


@dataclass
class Record:
    id: str
    files: str  # a digest of the data
    settings: Settings  # that all runs share
    score: str  # the metric that ranks the arms
    default_lr: float | None  # which the arms' grids scale; None if the rate is fixed
    arms: dict[str, Arm] = field(default_factory=dict)
    lrs: list[float] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)  # empty for the default
    chosen: list[str] = field(default_factory=list)  # the name of each arm's best trial, once all have run
    format_version: int = FORMAT_VERSION

    @classmethod
    def begin(cls, run: Run, default_lr: float | None) -> Self:
        files = run.datamodule.fingerprint()
        return cls(uuid.uuid4().hex[:12], files, _essentials(run.settings), score_of(run.model), default_lr)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / STUDY_FILE).exists():
            return None
        saved = json.loads((folder / STUDY_FILE).read_text())
        if (version := saved.get("format_version", 1)) > FORMAT_VERSION:
            raise ValueError(f"The study in {folder} has format {version}, which needs a newer rgc-lightning.")
        saved = saved if "arms" in saved else _migrate_legacy(saved, folder)
        return cls(**saved | {"arms": {name: Arm(*arm) for name, arm in saved["arms"].items()}})

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.1 began the study."""
        return self.format_version == 1

    @property
    def defaults(self) -> Settings:
        """The settings that a study of an earlier format needs under the user's flags."""
        model = {"rebase_bn": False, "solve_again": False} if self.score == "val/acc" else {}
        return flatten({"data": format_1.DATA_SETTINGS, "model": model}) if self.is_legacy else {}

    def write(self, folder: Path) -> None:
        write_json(folder / STUDY_FILE, asdict(self))

    def add_arms(self, names: Iterable[str]) -> None:
        """Add those that are new, with as many trials as the baseline, and with the multiplier that the user fixed."""
        fixed = self.settings.get(MULTIPLIER)
        for name in names:
            grid = ARMS[name].grid[: len(self.arms.get(BASELINE, ARMS[BASELINE]).grid)]
            grid = [(factor, multiplier if fixed is None else fixed) for factor, multiplier in grid]
            self.arms.setdefault(name, ARMS[name]._replace(grid=grid))

    def check(self, run: Run, folder: Path) -> None:
        """Raise unless `run` has the study's settings and data. A setting that is newer counts as its default."""
        began = _defaults_of(run) | self.defaults | self.settings | {"files": self.files}
        for key, value in (_essentials(run.settings) | {"files": run.datamodule.fingerprint()}).items():
            if value != began.get(key, value) and not (self.is_legacy and key == MULTIPLIER):  # its arms set their own
                change = "data" if key == "files" else f"{key.split('.')[0]} settings ({key}={began[key]!r})"
                raise ValueError(f"{folder} holds a study with other {change}. Choose another --output.")


def _migrate_legacy(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Release 0.1 kept its arms and rates only in the runs' names. Each arm had one setting, and timm's own head."""
    names = (re.fullmatch(r"([a-z]+)(?:-lr(.+))?-seed-?\d+", path.name) for path in sorted(folder.glob("runs/*")))
    runs = [name.groups() for name in names if name]
    settings = {key: value for key, value in _essentials(flatten(saved)).items() if key != MULTIPLIER}
    solved = {"rgc.head": settings.get("rgc.head") or _CLASS_LAYERS.get(settings.get("model.architecture", ""))}
    arms = {}
    for name, multiplier in {"rand": 10.0, "rgc": None, "paper": 1.0, "probe": 10.0}.items():
        if name in ("rand", "rgc", *(arm for arm, _ in runs)):
            head = {"init": "model"} if ARMS[name].settings["init"] == "rand" else solved
            arms[name] = Arm(ARMS[name].title, ARMS[name].settings | head, [(1, multiplier)])
    return {
        **{"id": saved["id"], "files": saved["files"], "settings": settings, "format_version": 1},
        "score": "val/map_50" if "model.architecture" in settings else "val/acc",
        "default_lr": None,
        "arms": arms,
        "lrs": sorted({float(lr) for _, lr in runs if lr}),
    }


def _defaults_of(run: Run) -> Settings:
    classes: dict[str, Any] = {"model": type(run.model), "data": type(run.datamodule), "rgc": RGCHeadInit}
    return {
        f"{section}.{name}": parameter.default
        for section, cls in classes.items()
        for name, parameter in inspect.signature(cls).parameters.items()
    }


def _essentials(settings: Settings) -> Settings:
    skipped = {f"{section}.{name}" for section in SECTIONS for name in (*_INCIDENTAL, "class_path")}
    return {key: value for key, value in settings.items() if key.split(".")[0] in SECTIONS and key not in skipped}
