"""study.json: what a study's runs have in common, so that it can be continued. Only this module reads it."""

import inspect
import json
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from rgc_lightning.callback import RGCHeadInit
from rgc_lightning.images import format_1
from rgc_lightning.output.generated import STUDY_FILE
from rgc_lightning.runs.folder import write_json
from rgc_lightning.runs.run import Run
from rgc_lightning.runs.settings import SECTIONS, Settings, flatten, nest
from rgc_lightning.training.checkpoints import FORMAT_VERSION

_INCIDENTAL = {"root", "images", "cache_dir", "cache_gb", "enable_progress_bar", "default_root_dir", "logger"}
_INCIDENTAL |= {"class_path", "head_lr_multiplier"}


class Record(NamedTuple):
    id: str
    settings: Settings  # that all runs share
    files: str  # a digest of the data
    defaults: Settings  # that a study of an earlier format needs under the user's flags


def new_record(run: Run) -> Record:
    return Record(uuid.uuid4().hex[:12], _essentials(run.settings), run.datamodule.fingerprint(), {})


def read_record(folder: Path) -> Record | None:
    if not (folder / STUDY_FILE).exists():
        return None
    saved = json.loads((folder / STUDY_FILE).read_text())
    version = saved.get("format_version", 1)
    if version > FORMAT_VERSION:
        raise ValueError(f"The study in {folder} has format {version}, which needs a newer rgc-lightning.")
    defaults = flatten({"data": format_1.DATA_SETTINGS}) if version == 1 else {}
    return Record(saved["id"], _essentials(flatten(saved)), saved["files"], defaults)


def write_record(folder: Path, record: Record) -> None:
    described = {"format_version": FORMAT_VERSION, "id": record.id, "files": record.files}
    write_json(folder / STUDY_FILE, described | nest(record.settings))


def check_record(record: Record, run: Run, folder: Path) -> None:
    """Raise unless `run` has the settings and the data of the study. A setting that is newer counts as its default."""
    began = _defaults_of(run) | record.defaults | record.settings
    for key, value in (_essentials(run.settings) | {"files": run.datamodule.fingerprint()}).items():
        if value != (before := (began | {"files": record.files}).get(key, value)):
            change = "other data" if key == "files" else f"other {key.split('.')[0]} settings ({key}={before!r})"
            raise ValueError(f"{folder} holds a study with {change}. Choose another --output.")


def _defaults_of(run: Run) -> Settings:
    classes: dict[str, Any] = {"model": type(run.model), "data": type(run.datamodule), "rgc": RGCHeadInit}
    return {
        f"{section}.{name}": parameter.default
        for section, cls in classes.items()
        for name, parameter in inspect.signature(cls).parameters.items()
    }


def _essentials(settings: Settings) -> Settings:
    split = {key: key.partition(".") for key in settings}
    return {
        key: settings[key] for key, (part, _, name) in split.items() if part in SECTIONS and name not in _INCIDENTAL
    }
