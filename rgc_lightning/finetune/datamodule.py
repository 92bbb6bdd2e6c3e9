"""The classifier's data module."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args, override

import numpy as np

from rgc_lightning.arguments import expect, expect_one_of, taken_by
from rgc_lightning.images.columns import LabelOptions
from rgc_lightning.images.datamodule import Choice, SplitDataModule
from rgc_lightning.images.dataset import ImageSet, Source
from rgc_lightning.images.decode import View
from rgc_lightning.images.decoding import STRIP, Decoding
from rgc_lightning.images.layout import BoxesFoundError, list_labelled
from rgc_lightning.images.listing import Listing, Sample, Task
from rgc_lightning.images.preprocessing import Preprocessing
from rgc_lightning.images.targets import TARGETS

_FEWEST_TO_REFUSE = 5  # distinct files with two labels; fewer are slips, or placeholders such as a blank image


class ImageDataModule(SplitDataModule[ImageSet]):
    """Images from class folders or tables, decoded once and augmented in whole batches on the device.

    Args:
        root: A folder of class folders or of splits (train, val, test), a CSV or JSON Lines table with the columns path
            and label, or a folder that holds such a table or one for each split.
        image_size: Side of the square images in pixels. By default the backbone's own.
        batch_size: Images in a step, on each device.
        val_fraction: Share of each class to hold out if the data has no validation split.
        split_seed: Seed of that split.
        augment: Train on random crops. If false, or with no epochs to train, the evaluation crop is used.
        min_crop_area: The smallest share of an image that a random crop covers.
        flip: Mirror half of the random crops. "auto" does unless that turns one class into another.
        images: The folder that a table's paths are relative to. By default the table's own.
        cache_dir: Where decoded images are kept. By default ~/.cache/rgc_lightning.
        cache_gb: The most that `cache_dir` holds. A larger split is decoded again in each epoch.
        task: One class for each image, several labels, or numbers. "auto" goes by the table's labels.
        path_column: The table's column of paths or ids, if it has no usual name.
        label_column: Its column of labels, or a list of columns of 0 and 1 or of numbers.
        split_column: Its column of train, val and test; "" for none.
        group_column: Its column of groups, such as patients, that stay on one side of the split; "" for none.
        group_copies: Keep exact, resized and recompressed copies of a photo on one side of the split.
        pixel_range: The [low, high] of 16-bit and floating-point images. By default that of the training images.
        squash: Resize whole images to the square, and crop none in evaluation. "auto" does if some are beyond 2:1.
        legacy: List, decode and split as release 0.1 did. Its checkpoints and studies set this themselves.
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
        flip: Choice = "auto",
        images: str | Path | None = None,
        cache_dir: str | Path | None = None,
        cache_gb: float = 8.0,
        *,
        task: Task | Literal["auto"] = "auto",
        path_column: str | None = None,
        label_column: list[str] | str | None = None,
        split_column: str | None = None,
        group_column: str | None = None,
        group_copies: bool = True,
        pixel_range: list[float] | None = None,
        squash: Choice = "auto",
        legacy: bool = False,
    ) -> None:
        super().__init__(**taken_by(SplitDataModule, locals()))
        expect("above 0 and at most 1", min_crop_area=min_crop_area)
        expect_one_of(("auto", *get_args(Task)), task=task)
        self.augment, self.min_crop_area, self.squash = augment, min_crop_area, squash
        labels = (label_column,) if isinstance(label_column, str) else tuple(label_column or ())
        self._options = LabelOptions(task, path_column, labels, split_column, group_column)

    @property
    def task(self) -> Task:
        return self.listing.task

    @property
    def asked_task(self) -> Task | Literal["auto"]:
        return self._options.task

    @property
    def preprocessing(self) -> Preprocessing:
        """The model's, at `image_size`. A plain LightningModule gets that of its timm network, or else ImageNet's."""
        return self._preprocessing(self.decoding)

    def _preprocessing(self, decoding: Decoding) -> Preprocessing:
        if told := self.spec.preprocessing:
            found = replace(told, size=self.image_size or told.size)
        else:
            parts = () if self._module is None else self._module.modules()
            config: Any = next((part.pretrained_cfg for part in parts if hasattr(part, "pretrained_cfg")), {})
            found = Preprocessing.from_timm(config, self.image_size)
        return found.squashed() if decoding.squash else found

    @override
    def _list(self) -> Listing:
        asked, known = self._options.task, self._known_task
        if known and asked not in ("auto", known):
            raise ValueError(f"The model's task is {known}, so --data.task {asked} cannot apply to it.")
        options = replace(self._options, task=known or asked, legacy=self._is_legacy)
        try:
            return list_labelled(self.root, self.images, options)
        except BoxesFoundError as error:
            raise ValueError(f"{error} To train a detector on them, add --model ObjectDetector.") from None

    @override
    def _count_labels(self, samples: list[Sample]) -> Counter[str]:
        return TARGETS[self.task].count([sample.label for sample in samples])

    @override
    def _suited(self, decoding: Decoding, infos: np.ndarray) -> Decoding:
        decoding = super()._suited(decoding, infos)
        return decoding.with_shape_of(infos) if self.squash == "auto" else replace(decoding, squash=self.squash)

    @override
    def _decoder(self, split: str, decoding: Decoding) -> View:
        if split == "train" and self.augment and self._will_train:
            return View(self._preprocessing(decoding), "whole", decoding)
        return View(self._preprocessing(decoding), "exact" if split == "test" else "crop", decoding)

    @override
    def _create_set(self, split: str, source: Source) -> ImageSet:
        view = self._decoder(split, source.decoder.decoding)
        return ImageSet(source, view, TARGETS[self.task], self.class_names, self.min_crop_area)

    @override
    def _check_trainable(self, dataset: ImageSet) -> None:
        if reason := TARGETS[self.task].why_untrainable([sample.label for sample in dataset.samples]):
            raise ValueError(f"{reason} under {self.root}.")
        if self.task == "multiclass" and self._options.task == "auto" and not self._is_legacy:
            _refuse_class_of_copies(dataset)

    @override
    def _describe(self, split: str, dataset: ImageSet) -> Iterator[str]:
        yield from super()._describe(split, dataset)
        if split == "train" and dataset.view.decoding.squash:
            yield "  Images are resized whole to the square, not cropped to it; --data.squash false crops them."
        elif count := dataset.cropped_strips:
            yield f"  Images beyond {STRIP}:1, which are cropped: {count:,}. --data.squash true shows them whole."


def _refuse_class_of_copies(dataset: ImageSet) -> None:
    """Raise if a class is mostly files of other classes, as a folder `all` beside them is."""
    pairs = set(zip(dataset.digests.tolist(), (sample.label for sample in dataset.samples), strict=True))
    label_counts, sizes = Counter(digest for digest, _ in pairs), Counter(label for _, label in pairs)
    for label, count in Counter(label for digest, label in pairs if label_counts[digest] > 1).most_common(1):
        if count >= _FEWEST_TO_REFUSE and 2 * count > sizes[label]:
            raise ValueError(
                f"{count:,} of the training images of {label!r} are copies of files in other classes, so they have two "
                "labels. Move the copies away, or pass --data.task multiclass to train on them as they are."
            )
