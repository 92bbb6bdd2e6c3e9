"""What a run takes from the checkpoint that it starts from, and which of those settings flags may change."""

import copy
from pathlib import Path
from typing import Any

from rgc_lightning.runs.folder import BEST, LAST, RunFolder, find_checkpoint, read_metrics
from rgc_lightning.runs.schema import Classes, choose_classes
from rgc_lightning.runs.settings import Settings, flatten
from rgc_lightning.training.checkpoints import kind_of, read_checkpoint

_FIXED = ("model", "data", "rgc", "init", "seed_everything")
_FREE = ("data.root", "data.images", "data.cache_dir", "data.cache_gb", "model.compile")
_COLUMNS = ("data.path_column", "data.label_column", "data.split_column", "data.group_column")
_FREE_TO_EVALUATE = ("data.batch_size", "data.format", "data.group_copies", *_COLUMNS)
# When the first setting is changed, the stored value of the second would defeat it, and gives way to the third.
_SUPERSEDES = (
    ("data.root", "data.images", None),
    ("trainer.max_steps", "trainer.max_epochs", None),
    ("trainer.max_epochs", "trainer.max_steps", -1),
)


class Origin:
    """The checkpoint that `given` settings name, if any. This is the one place that reads a checkpoint's settings.

    It keeps no tensor that maps the file, because Windows cannot replace a mapped file, as a resumed run has to.

    Attributes:
        path: The checkpoint's file, or None for a new run.
        defaults: The settings that apply where no flag is given.
        model_arguments: What rebuilds a built-in model with no download.
        data_state: The data module's state, which holds the split.
        run_id: The id of the run that wrote it, if `command` continues that run in the checkpoint's folder.
    """

    def __init__(self, given: Settings, command: str, classes: Classes) -> None:
        self._command = command
        self.path: Path | None = None
        self.defaults: Settings = {}
        self.model_arguments: dict[str, Any] = {}
        self.data_state: dict[str, Any] | None = None
        self.run_id: str | None = None
        if name := given.get("ckpt_path"):
            root = given.get("trainer.default_root_dir")
            self._read(find_checkpoint(name, root, LAST if command == "fit" else BEST), given, classes)

    def apply(self, given: Settings) -> Settings:
        """Return `given` over the checkpoint's settings."""
        stored, settings = self.defaults, self.defaults | given
        for changed, companion, neutral in _SUPERSEDES:
            is_changed = changed in stored and settings[changed] not in (stored[changed], None, -1)
            if is_changed and companion in stored and settings[companion] == stored[companion]:
                settings[companion] = neutral
        return settings

    def refuse_changes(self, settings: Settings) -> None:
        """Raise if `settings` differ where the checkpoint's state would silently win, or lose its meaning."""
        free = _FREE if self._command == "fit" else _FREE + _FREE_TO_EVALUATE
        for key, value in self.defaults.items():
            if key.split(".")[0] in _FIXED and key not in free and settings.get(key, value) != value:
                raise ValueError(
                    f"The checkpoint has {key}={value!r}, so --{key} {settings[key]} cannot apply to it. Leave the "
                    "flag out, or start a new run."
                )

    def _read(self, path: Path, given: Settings, classes: Classes) -> None:
        self.path, checkpoint = path, read_checkpoint(path)
        record = checkpoint.get("callbacks", {}).get(RunFolder.__qualname__)  # a plain Trainer writes none
        if kind := kind_of(checkpoint):
            self.model_arguments = checkpoint["hyper_parameters"]
        if record:
            wanted = ("",) if self._command == "fit" else ("model.", "data.", "trainer.precision")
            self.defaults = {key: value for key, value in flatten(record["settings"]).items() if key.startswith(wanted)}
            # In place only from the last checkpoint: from any other, later training would be overwritten.
            if self._command == "fit" and path.name == LAST and read_metrics(path.parent).get("id") == record["id"]:
                self.run_id = record["id"]
        elif kind:
            is_expected = kind == getattr(choose_classes({}, classes)["model_class"], "kind", kind)
            self.defaults = flatten({"model": self.model_arguments | ({} if is_expected else {"class_path": kind})})
        data_class = choose_classes(self.defaults | given, classes)["datamodule_class"]
        self.data_state = copy.deepcopy(checkpoint.get(data_class.__qualname__))
