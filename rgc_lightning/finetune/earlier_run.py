"""What a classifier takes from the checkpoint of an earlier run that `weights` names."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from rgc_lightning.console import say
from rgc_lightning.finetune.datamodule import ImageDataModule
from rgc_lightning.finetune.network import head_names
from rgc_lightning.finetune.objective import Objective
from rgc_lightning.images.decode import digest_of_file
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.listing import Listing, examples
from rgc_lightning.images.preprocessing import Preprocessing
from rgc_lightning.images.provenance import Provenance
from rgc_lightning.layers.gated_softmax import GatedSoftmax
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.training.checkpoints import METADATA_KEY, kind_of, read_checkpoint


class EarlierRun:
    """The classes, the preprocessing and the split of a classifier's checkpoint. It keeps none of the weights.

    Attributes:
        provenance: The data that it was trained on, by which the same images are held out again.
    """

    def __init__(self, path: Path, checkpoint: dict[str, Any]) -> None:
        metadata, self._path = checkpoint[METADATA_KEY], path
        self._class_names: list[str] = metadata["class_names"]
        self._preprocessing = Preprocessing(**metadata["preprocessing"])
        self._task = checkpoint["hyper_parameters"].get("task", "multiclass")
        provenance = Provenance.find(checkpoint)
        self.provenance = provenance and provenance.as_start()

    @classmethod
    def find(cls, weights: str | None, kind: str) -> Self | None:
        """Return None unless the file `weights` was saved by a model of this `kind`."""
        path = Path(weights or "").expanduser()
        if path.suffix == ".ckpt" and path.is_file() and kind_of(checkpoint := read_checkpoint(path)) == kind:
            return cls(path, checkpoint)
        return None

    def preprocessing(self, default: Preprocessing, size: int | None) -> Preprocessing:
        """Return the preprocessing that the weights were trained on. Whether to squash is for the new data to say."""
        saved = replace(self._preprocessing, size=size or self._preprocessing.size)
        is_squashed = saved == saved.squashed()
        return replace(saved, crop_mode=default.crop_mode, crop_pct=default.crop_pct) if is_squashed else saved

    @property
    def decoding(self) -> Decoding | None:
        """The pixel range that the weights know, which holds unless the new images' is far from it."""
        pixel_range = self.provenance and self.provenance.decoding.pixel_range
        return Decoding(pixel_range) if pixel_range else None

    def classes_for(self, data: ImageDataModule) -> list[str]:
        """Return the checkpoint's classes, and then the new ones of `data`, where RGC looks for them.

        A class that `data` lacks is kept, unless its images have another label now, or no class is the checkpoint's.
        """
        names, known = data.class_names, set(self._class_names)
        wanted = set(names)
        if not wanted.isdisjoint(known) and data.task != self._task and data.asked_task == "auto":
            raise ValueError(
                f"The checkpoint's task is {self._task}, but these labels read as {data.task}. Choose with --data.task."
            )
        if data.task == self._task != "regression" and not wanted.isdisjoint(known) and (absent := known - wanted):
            if gone := self._relabelled(absent, data.listing):
                say(f"Classes that are dropped, because their images have other labels now: {examples(gone)}.")
            if kept := absent - gone:
                say(f"Classes with no image here, which keep their weights: {examples(kept)}.")
            wanted |= kept
        return [name for name in self._class_names if name in wanted] + [name for name in names if name not in known]

    def _relabelled(self, names: set[str], listing: Listing) -> set[str]:
        """Return those of the classes `names` whose images are mostly in `listing`."""
        if not self.provenance:
            return set()
        legacy, known = self.provenance.decoding.legacy, self.provenance.after.examples
        present = {digest_of_file(listing.folder / sample.path, legacy) for sample in listing.samples}
        # Format 1 does not say which files a class had, so there all of them stand for each.
        files = {name: set(known.get(name) or self.provenance.trained.tolist()) for name in names}
        return {name for name in names if len(files[name] & present) > (0.5 if known else 0.99) * len(files[name])}

    @torch.no_grad()
    def copy_head(self, network: nn.Module, objective: Objective, names: list[str], task: str) -> bool:
        """Copy the checkpoint's weights for those of `names` that it has. Return False if its head does not fit."""
        places = {name: place for place, name in enumerate(self._class_names)}
        pairs = [(row, places[name]) for row, name in enumerate(names) if name in places]
        # A regression's outputs are standardised all together, by either the old targets or the new.
        if task != self._task or len(pairs) < (len(names) if task == "regression" else 1):
            return False
        rows, saved_rows = map(list, zip(*pairs, strict=True))
        checkpoint = read_checkpoint(self._path)
        saved = {key.removeprefix("network."): each for key, each in checkpoint["state_dict"].items()}
        if isinstance(network, MultiDepthClassifier) != any(key.startswith("backbone.") for key in saved):
            return False
        for name in head_names(network):
            head = network.get_submodule(name)
            own = head.state_dict()
            theirs = {key.removeprefix(f"{name}."): each for key, each in saved.items() if key.startswith(f"{name}.")}
            if own.keys() != theirs.keys() or any(own[key].shape[1:] != theirs[key].shape[1:] for key in own):
                return False
            if not isinstance(head, GatedSoftmax):
                for key, values in own.items():
                    values[rows] = theirs[key][saved_rows].to(values)
            elif names == self._class_names:  # its classes share weights, so it is kept whole or not at all
                head.load_state_dict(theirs)
            else:
                return False
        if isinstance(network, MultiDepthClassifier):
            network.set_scaling(saved["center"], saved["scale"])
        objective.load_settings(
            {key: [checkpoint[METADATA_KEY][key][row] for row in saved_rows] for key in objective.settings()}
        )
        return True
