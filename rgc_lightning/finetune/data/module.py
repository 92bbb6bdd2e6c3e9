"""The data module."""

import hashlib
import math
import os
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from rgc_lightning.callback.console import say
from rgc_lightning.finetune.data import cache
from rgc_lightning.finetune.data.dataset import EachRowOnce, ImageSet, already_batched
from rgc_lightning.finetune.data.decode import View
from rgc_lightning.finetune.data.folders import list_folders
from rgc_lightning.finetune.data.listing import Listing, Sample, examples, in_natural_order, is_image
from rgc_lightning.finetune.data.preprocessing import Preprocessing
from rgc_lightning.finetune.data.provenance import Provenance, digest
from rgc_lightning.finetune.data.splits import choose_validation, with_validation
from rgc_lightning.finetune.data.table import list_table

_UNREADABLE_SHOWN = 20


class ImageDataModule(LightningDataModule):
    """Images from class folders or a CSV, decoded once and augmented in whole batches on the device.

    Args:
        root: A folder of class folders, a folder of splits (train, val, test) that hold class folders, or a CSV with
            the columns path and label, and optionally split and group.
        image_size: Side of the square images in pixels. By default the backbone's own.
        batch_size: Images in a step, on each device.
        val_fraction: Share of each class to hold out if the data has no validation split.
        split_seed: Seed of that split.
        augment: Train on random crops. If false, or with no epochs to train, the evaluation crop is used.
        min_crop_area: The smallest share of an image that a random crop covers.
        flip: Mirror half of the random crops. Switch it off for text, or where left and right matter.
        images: The folder that a CSV's paths are relative to. By default the CSV's own.
        cache_dir: Where decoded images are kept. By default ~/.cache/rgc_lightning.
        cache_gb: The most that `cache_dir` holds. A larger split is decoded again in each epoch.
    """

    def __init__(
        self,
        root: str | Path,
        image_size: int | None = None,
        batch_size: int = 64,
        val_fraction: float = 0.2,
        split_seed: int = 0,
        augment: bool = True,
        min_crop_area: float = 0.35,
        flip: bool = True,
        images: str | Path | None = None,
        cache_dir: str | Path | None = None,
        cache_gb: float = 8.0,
    ) -> None:
        super().__init__()
        for name, value, is_valid, expected in (
            ("image_size", image_size, image_size is None or image_size > 0, "at least 1"),
            ("batch_size", batch_size, batch_size > 0, "at least 1"),
            ("val_fraction", val_fraction, 0 <= val_fraction < 1, "at least 0 and under 1"),
            ("min_crop_area", min_crop_area, 0 < min_crop_area <= 1, "above 0 and at most 1"),
        ):
            if not is_valid:
                raise ValueError(f"Expected `{name}` to be {expected}, got {value}.")
        self.root = Path(root).expanduser().absolute()
        self.images = None if images is None else Path(images).expanduser().absolute()
        self.image_size, self.batch_size = image_size, batch_size
        self.val_fraction, self.split_seed = val_fraction, split_seed
        self.augment, self.min_crop_area, self.flip = augment, min_crop_area, flip
        self.cache_dir = cache.default_folder() if cache_dir is None else Path(cache_dir).expanduser()
        self.cache_gb = cache_gb
        self._loaded: Provenance | None = None
        self._recorded: Provenance | None = None
        self._split: tuple[Provenance | None, list[Sample]] | None = None
        self._sets: dict[tuple[Any, ...], ImageSet] = {}

    @cached_property
    def listing(self) -> Listing:
        if not self.root.exists():
            raise FileNotFoundError(f"The data root {self.root} does not exist.")
        if is_image(self.root.name) and self.root.is_file():
            raise ValueError(f"The data root {self.root} is an image. Give a folder of class folders, or a CSV.")
        return list_folders(self.root) if self.root.is_dir() else list_table(self.root, self.images or self.root.parent)

    @property
    def class_names(self) -> list[str]:
        """The attached model's class names if it has any, else the training split's. Labels are matched by name."""
        if names := getattr(self._module, "class_names", None):
            return names
        labels = {sample.label for sample in self.listing.samples if sample.split in (None, "train")}
        return in_natural_order(labels | set(self.listing.empty_classes))

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def preprocessing(self) -> Preprocessing:
        """That of the attached model's timm backbone, or else ImageNet's."""
        module = self._module
        if hasattr(module, "preprocessing_at"):
            return module.preprocessing_at(self.image_size)
        parts = () if module is None else module.modules()
        config: Any = next((part.pretrained_cfg for part in parts if hasattr(part, "pretrained_cfg")), {})
        return Preprocessing.from_timm(config, self.image_size)

    @property
    def samples(self) -> list[Sample]:
        """Every sample with its split: the data's own, a checkpoint's, or a new stratified one."""
        if self._split is None or self._split[0] is not self._earlier:
            self._split = self._earlier, self._make_split(self._earlier)
        return self._split[1]

    def _make_split(self, earlier: Provenance | None) -> list[Sample]:
        samples = self.listing.samples
        if any(sample.split == "val" for sample in samples):
            return with_validation(samples, set())
        if earlier and self._is_same_data(earlier):
            return with_validation(samples, set(earlier.held_out))
        candidates = [sample for sample in samples if sample.split != "test"]
        return with_validation(samples, choose_validation(candidates, self.val_fraction, self.split_seed))

    def fingerprint(self) -> str:
        """Return a digest of the files, their labels and their splits."""
        described = [(*sample, digest(self.listing.folder / sample.path)) for sample in self.samples]
        return hashlib.sha256(ascii(described).encode()).hexdigest()

    def dataset(self, split: str) -> ImageSet:
        """Return the readable images of "train", "val" or "test", decoding them unless they are cached."""
        will_train = self.trainer is None or self.trainer.max_epochs != 0
        view = View(self.preprocessing, whole=split == "train" and self.augment and will_train)
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        names = self.class_names
        key = split, view, device, *names
        if key not in self._sets:
            folder, samples = self.listing.folder, self._samples_of(split)
            if unknown := in_natural_order({sample.label for sample in samples} - set(names)):
                raise ValueError(f"The {split} images have classes that training does not: {examples(unknown)}.")
            paths, in_use = [folder / each.path for each in samples], [each.cache_file for each in self._sets.values()]
            scan = cache.scan(paths, view, self.cache_dir, int(self.cache_gb * 1e9), in_use)
            self._sets[key] = ImageSet(folder, samples, names, view, scan, device, self.min_crop_area, self.flip)
            self._describe(split, self._sets[key], streams=scan.pixels is None)
        if self._sets[key].unreadable and not len(self._sets[key]):
            path, reason = next(iter(self._sets[key].unreadable.items()))
            raise ValueError(f"None of the {split} images can be read. The first is {path}: {reason}.")
        return self._sets[key]

    @override
    def prepare_data(self) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            for note in self.listing.notes:
                say(note)
            classes = {sample.label for sample in self.dataset("train").samples}
            if len(classes) < 2:
                raise ValueError(
                    f"Training needs images of two classes or more; {self.root} has {examples(classes) or 'none'}."
                )
            self.dataset("val")

    @override
    def train_dataloader(self) -> DataLoader:
        dataset = self.dataset("train")
        # A short last batch makes a noisy step, and BatchNorm fails on a single row.
        whole, rest = divmod(math.ceil(len(dataset) / self._ranks[0]), self.batch_size)
        drop_last = whole > 0 and 0 < 2 * rest <= self.batch_size
        if self.trainer is None:
            return DataLoader(dataset, self.batch_size, shuffle=True, drop_last=drop_last, collate_fn=already_batched)
        # On one device too: its order depends only on the seed and the epoch, so a resumed run sees the same batches.
        sampler: Any = DistributedSampler(dataset, *self._ranks, seed=int(os.environ.get("PL_GLOBAL_SEED", 0)))
        return self._loader(dataset, sampler, drop_last)

    @override
    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._evaluation_loader("val") if len(self.dataset("val")) else []

    @override
    def test_dataloader(self) -> DataLoader:
        if not len(self.dataset("test")):
            raise ValueError(f"{self.root} has no image to test on.")
        return self._evaluation_loader("test")

    @override
    def state_dict(self) -> dict[str, Any]:
        self._recorded = self._recorded or Provenance.of(self.root, self.listing, self.samples)
        return self._recorded._asdict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._loaded is None or self._loaded.held_out != state_dict["held_out"]:
            self._sets, self._recorded = {}, None
        self._loaded = Provenance.read(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sets": {}}  # a spawned process maps the cache again rather than receiving a copy

    @property
    def _module(self) -> Any:
        return self.trainer.lightning_module if self.trainer else None

    @property
    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)

    @property
    def _earlier(self) -> Provenance | None:
        """What the checkpoint that is being resumed or scored, or that the model came from, was trained on."""
        return self._loaded or getattr(self._module, "provenance", None)

    def _is_same_data(self, earlier: Provenance) -> bool:
        return earlier.was_split_from(self.root, self.listing)

    def _samples_of(self, split: str) -> list[Sample]:
        given, earlier = {sample.split for sample in self.listing.samples}, self._earlier
        if self.trainer is None or self.trainer.state.fn == "fit":
            if self._loaded and not self._is_same_data(self._loaded):
                raise ValueError(
                    f"{self.root} does not hold the checkpoint's images. To start on new ones, use --model.weights."
                )
        elif earlier and given == {None} and not self._is_same_data(earlier):
            say("This is not the data that the checkpoint was split from, so all of it is scored.")
            return self.listing.samples
        if split == "test" and "test" not in given:
            say("The data has no test split, so the validation split stands in.")
            split = "val"
        return [sample for sample in self.samples if sample.split == split]

    def _evaluation_loader(self, split: str) -> DataLoader:
        return self._loader(self.dataset(split), EachRowOnce(self.dataset(split), *self._ranks))

    def _loader(self, dataset: ImageSet, sampler: DistributedSampler[int], drop_last: bool = False) -> DataLoader:
        # With a generator of its own, starting a loader draws nothing from the stream that the crops come from.
        return DataLoader(
            dataset,
            self.batch_size,
            sampler=sampler,
            drop_last=drop_last,
            collate_fn=already_batched,
            generator=torch.Generator(),
        )

    def _describe(self, split: str, dataset: ImageSet, streams: bool) -> None:
        counts = Counter(sample.label for sample in dataset.samples)
        line = f"{split}: {len(dataset):,} images"
        if counts:
            extremes = " to ".join(f"{count:,}" for count in sorted({min(counts.values()), max(counts.values())}))
            line += f" in {len(counts):,} classes, {extremes} of each"
            line += "; too large for the cache, so read from the files in each epoch" if streams else ""
        say(f"{line}.")
        if split == "train":
            say(f"  Classes: {examples(self.class_names)}.")
        elif self._earlier and (seen := self._earlier.count_trained(dataset.folder, dataset.samples)):
            say(f"  The model was trained on {seen:,} of these files, which flatters the score.")
        if split == "train" and (empty := [name for name in self.class_names if name not in counts]):
            say(f"  Classes with no training image: {examples(empty)}.")
        if split != "train":
            trained = {sample.group for sample in self.samples if sample.split == "train"} - {None}
            if shared := sorted({str(sample.group) for sample in dataset.samples if sample.group in trained}):
                say(f"  Groups that are in train too, which flatters the score: {examples(shared)}.")
        for path, reason in list(dataset.unreadable.items())[:_UNREADABLE_SHOWN]:
            say(f"  Left out {path}: {reason}.")
        if len(dataset.unreadable) > _UNREADABLE_SHOWN:
            say(f"  Left out {len(dataset.unreadable) - _UNREADABLE_SHOWN:,} more unreadable files.")
