"""The detector's data module."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import torch
from torch.utils.data import DataLoader
from typing_extensions import override

from rgc_lightning.detection.data.annotations import BoxListing
from rgc_lightning.detection.data.dataset import BoxSet
from rgc_lightning.detection.data.geometry import Fault
from rgc_lightning.detection.data.layouts import Format, list_boxes
from rgc_lightning.detection.data.letterbox import Letterbox
from rgc_lightning.images import summary
from rgc_lightning.images.cache import Scan
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.images.listing import Sample, examples
from rgc_lightning.output.spreadsheet import write_csv

DEFAULT_IMAGE_SIZE = 800


class DetectionDataModule(SplitDataModule[BoxSet]):
    """Images with boxes from COCO JSON or VOC XML, decoded once.

    Args:
        root: A folder that holds the annotations and the images, or one COCO file.
        format: Which annotations to read. "auto" takes COCO JSON if there is any, and else VOC XML.
        image_size: The longer side of the images in pixels. By default the model's, which is 800 for a new one.
        batch_size: Images in a step, on each device.
        val_fraction: Share of the images to hold out if the data has no validation split.
        split_seed: Seed of that split.
        flip: Mirror half of the training images. Switch it off for text, or where left and right matter.
        images: The folder of the images, if they are not under the root.
        cache_dir: Where decoded images are kept. By default ~/.cache/rgc_lightning.
        cache_gb: The most that `cache_dir` holds. A larger split is decoded again in each epoch.
    """

    _unit = "box"
    listing: BoxListing

    def __init__(
        self,
        root: str | Path,
        format: Format = "auto",
        image_size: int | None = None,
        batch_size: int = 4,
        val_fraction: float = 0.2,
        split_seed: int = 0,
        flip: bool = True,
        images: str | Path | None = None,
        cache_dir: str | Path | None = None,
        cache_gb: float = 8.0,
    ) -> None:
        super().__init__(root, image_size, batch_size, val_fraction, split_seed, images, cache_dir, cache_gb)
        if format not in get_args(Format):
            raise ValueError(f"Expected `format` to be one of {get_args(Format)}, got {format!r}.")
        self.format, self.flip = format, flip

    @property
    def longer_side(self) -> int:
        return self.image_size or self.spec.longer_side or DEFAULT_IMAGE_SIZE

    @override
    def fingerprint(self) -> str:
        boxes = [(path, each.size, each.boxes) for path, each in sorted(self.listing.annotations.items())]
        return hashlib.sha256(ascii((super().fingerprint(), boxes)).encode()).hexdigest()

    @override
    def write_split(self, folder: Path) -> None:
        """Also write faulty_boxes.csv, if training or validation clips or leaves out any box."""
        super().write_split(folder)
        if faults := self.dataset("train").faults + self.dataset("val").faults:
            write_csv(folder / "faulty_boxes.csv", Fault._fields, faults)

    @override
    def _list(self) -> BoxListing:
        return list_boxes(self.root, self.images, self.format)

    @override
    def _count_labels(self, samples: list[Sample]) -> Counter[str]:
        return Counter(box.label for sample in samples for box in self.listing.annotations[sample.path].boxes)

    @override
    def _count_usable(self, dataset: BoxSet) -> Counter[str]:
        return Counter(box.label for boxes in dataset.boxes.values() for box in boxes if not box.ignored)

    @override
    def _decoder(self, split: str) -> Letterbox:
        return Letterbox(self.longer_side)

    @override
    def _create_set(self, split: str, samples: list[Sample], scan: Scan, device: torch.device) -> BoxSet:
        letterbox, training = self._decoder(split), split == "train"
        return BoxSet(self.listing, samples, self.class_names, letterbox, scan, device, training, self.flip)

    @override
    def _check_trainable(self, dataset: BoxSet) -> None:
        if not self._count_usable(dataset):
            raise ValueError(f"The training split of {self.root} has no usable box.")

    @override
    def _evaluation_loader(self, split: str) -> DataLoader:
        if not self._count_usable(self.dataset(split)):
            raise ValueError(f"The {split} split of {self.root} has no usable box, so it has no mAP.")
        return super()._evaluation_loader(split)

    @override
    def _describe(self, split: str, dataset: BoxSet) -> Iterator[str]:
        yield from super()._describe(split, dataset)
        if bare := sum(not boxes for boxes in dataset.boxes.values()):
            yield f"  Images with no box, which count as background: {bare:,}."
        if dataset.undecided:
            frame = "stored pixels, like others here" if dataset.ignores_exif else "upright image"
            yield f"  Turned by EXIF, with boxes taken to be on the {frame}: {examples(dataset.undecided)}."
        faults = (f"In {each.path}, the {each.label!r} from {each.box} {each.problem}" for each in dataset.faults)
        yield from summary.listed(faults, "faulty boxes")
