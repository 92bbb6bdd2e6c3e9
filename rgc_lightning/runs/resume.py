"""What a run takes from the checkpoint that it starts from, and which of those settings flags may change."""

import copy
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.images.table import TABLE_SUFFIXES, read_table
from rgc_lightning.runs.folder import BEST, LAST, RunFolder, find_checkpoint, read_metrics
from rgc_lightning.runs.schema import Classes, choose_classes
from rgc_lightning.runs.settings import SOLVE_BACKBONE, Settings, flatten
from rgc_lightning.training.checkpoints import kind_of, read_checkpoint

_FIXED = ("model", "data", "rgc", "init", "seed_everything")
_FREE = ("data.root", "data.images", "data.cache_dir", "data.cache_gb", "model.compile")
_COLUMNS = ("data.path_column", "data.label_column", "data.split_column", "data.group_column")
_FREE_TO_EVALUATE = ("data.batch_size", "data.format", "data.group_copies", *_COLUMNS)
_SPLIT = ("data.val_fraction", "data.split_seed", "data.group_copies")
_NETWORK = ("backbone", "backbone_args", "multi_depth", "gated_hidden", "gated_factors")
# When the first setting is changed, the stored value of the second would defeat it, and gives way to the third.
_SUPERSEDES = (
    ("data.root", "data.images", None),
    ("trainer.max_steps", "trainer.max_epochs", None),
    ("trainer.max_epochs", "trainer.max_steps", -1),
)


class Origin:
    """The checkpoint that `given` settings name, if any. This is the one place that reads a checkpoint's settings.

    "ckpt_path" continues or scores a run, and fixes its settings. "model.weights" starts a new run from one, and only
    suggests them.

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
        root = given.get("trainer.default_root_dir")
        if name := given.get("ckpt_path"):
            self._read(find_checkpoint(name, root, LAST if command == "fit" else BEST), given, classes)
            return
        if given.get("preset") == "solve":
            self.defaults = {"model.backbone": SOLVE_BACKBONE}
        if (weights := Path(given.get("model.weights") or "").expanduser()).suffix == ".ckpt" and weights.is_file():
            self.defaults |= _to_go_on_from(read_checkpoint(weights), given, choose_classes(given, classes))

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
        for key, value in self.defaults.items() if self.path else ():
            if key.split(".")[0] in _FIXED and key not in free and settings.get(key, value) != value:
                raise ValueError(
                    f"The checkpoint has {key}={value!r}, so --{key} {settings[key]} cannot apply to it. Leave the "
                    "flag out, or start a new run."
                )

    def changes_split(self, settings: Settings) -> bool:
        """Return whether `settings` ask for another split than the run that "model.weights" names had."""
        return not self.path and any(settings[key] != self.defaults[key] for key in _SPLIT if key in self.defaults)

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


def _to_go_on_from(checkpoint: dict[str, Any], given: Settings, classes: Classes) -> Settings:
    """Return a classifier's network and image size, and on the same data all of its data settings."""
    if kind_of(checkpoint) != ImageClassifier.kind or not issubclass(classes["model_class"], ImageClassifier):
        return {}
    arguments, record = checkpoint["hyper_parameters"], checkpoint.get("callbacks", {}).get(RunFolder.__qualname__)
    data = {key: each for key, each in flatten(record["settings"] if record else {}).items() if key.startswith("data.")}
    root = data.get("data.root")
    new_root = Path(given.get("data.root") or root or "").expanduser().absolute()
    if str(new_root) != root:
        carried = *_SPLIT, *_columns_in(new_root, {key: data[key] for key in _COLUMNS if data.get(key)})
        data = {key: each for key, each in data.items() if key in carried}
    settings = {f"model.{name}": arguments[name] for name in _NETWORK if arguments.get(name)} | data

    def is_taken(section: str, name: str) -> bool:
        parameters = inspect.signature(classes["model_class" if section == "model" else "datamodule_class"]).parameters
        return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    return {key: each for key, each in settings.items() if is_taken(*key.split(".")) and key != "data.class_path"}


def _columns_in(root: Path, columns: Settings) -> list[str]:
    """Return the keys of those `columns` that a table of `root` has. Without its groups, a split would leak."""
    names = {key: {each} if isinstance(each, str) else set(each) for key, each in columns.items()}
    wanted, header = set[str]().union(*names.values()), set[str]()
    for path in (root, *root.glob("*"), *root.glob("*/metadata.*")) if wanted else ():
        if path.suffix.lower() in TABLE_SUFFIXES:
            with suppress(OSError, ValueError):  # the listing reports it, if it matters
                header.update(read_table(path, lambda cells: len(wanted.intersection(cells))).header)
    return [key for key in names if names[key] <= header]
