"""The classifier's data module."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from rgc_lightning.images.cache import Scan
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.images.dataset import ImageSet
from rgc_lightning.images.decode import View
from rgc_lightning.images.folders import list_folders
from rgc_lightning.images.listing import DETECTION_HINT, Listing, Sample, examples, is_image
from rgc_lightning.images.preprocessing import Preprocessing
from rgc_lightning.images.table import list_table
from rgc_lightning.ranges import expect


class ImageDataModule(SplitDataModule[ImageSet]):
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

    _unit = "image"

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
        super().__init__(root, image_size, batch_size, val_fraction, split_seed, images, cache_dir, cache_gb)
        expect("above 0 and at most 1", min_crop_area=min_crop_area)
        self.augment, self.min_crop_area, self.flip = augment, min_crop_area, flip

    @property
    def preprocessing(self) -> Preprocessing:
        """The model's, at `image_size`. A plain LightningModule gets that of its timm network, or else ImageNet's."""
        if told := self.spec.preprocessing:
            return replace(told, size=self.image_size or told.size)
        parts = () if self._module is None else self._module.modules()
        config: Any = next((part.pretrained_cfg for part in parts if hasattr(part, "pretrained_cfg")), {})
        return Preprocessing.from_timm(config, self.image_size)

    @override
    def _list(self) -> Listing:
        if is_image(self.root.name) and self.root.is_file():
            raise ValueError(f"The data root {self.root} is an image. Give a folder of class folders, or a CSV.")
        if self.root.suffix == ".json" and self.root.is_file():
            raise ValueError(f"The data root {self.root} is JSON, not a CSV. {DETECTION_HINT}")
        return list_folders(self.root) if self.root.is_dir() else list_table(self.root, self.images or self.root.parent)

    @override
    def _count_labels(self, samples: list[Sample]) -> Counter[str]:
        return Counter(sample.label for sample in samples)

    @override
    def _decoder(self, split: str) -> View:
        will_train = self.trainer is None or self.trainer.max_epochs != 0
        return View(self.preprocessing, whole=split == "train" and self.augment and will_train)

    @override
    def _create_set(self, split: str, samples: list[Sample], scan: Scan, device: torch.device) -> ImageSet:
        folder, view = self.listing.folder, self._decoder(split)
        return ImageSet(folder, samples, self.class_names, view, scan, device, self.min_crop_area, self.flip)

    @override
    def _check_trainable(self, dataset: ImageSet) -> None:
        if len(classes := self._count_usable(dataset)) < 2:
            raise ValueError(
                f"Training needs images of two classes or more; {self.root} has {examples(classes) or 'none'}. "
                + DETECTION_HINT
            )
