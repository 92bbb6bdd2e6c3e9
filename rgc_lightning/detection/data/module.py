"""The detector's data module."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import get_args, override

from torch.utils.data import DataLoader

from rgc_lightning.arguments import expect_one_of, taken_by
from rgc_lightning.detection.data.annotations import BoxListing
from rgc_lightning.detection.data.dataset import BoxSet
from rgc_lightning.detection.data.geometry import Fault
from rgc_lightning.detection.data.layouts import Format, list_boxes
from rgc_lightning.detection.data.letterbox import Letterbox
from rgc_lightning.images import summary
from rgc_lightning.images.datamodule import Choice, SplitDataModule
from rgc_lightning.images.dataset import Source
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.listing import Sample, examples
from rgc_lightning.output.spreadsheet import write_csv

DEFAULT_IMAGE_SIZE = 800
_SMALL_BOX, _INVISIBLE_BOX = 8, 2  # pixels; the finest feature maps have a cell for every 4 or 8


class DetectionDataModule(SplitDataModule[BoxSet]):
    """Images with boxes from COCO JSON, VOC XML or YOLO text, decoded once.

    Args:
        root: A folder that holds the annotations and the images, one COCO file, or a data.yaml.
        format: Which annotations to read. "auto" takes the first of COCO, VOC and YOLO that there is.
        image_size: The longer side of the images in pixels. By default the model's, which is 800 for a new one.
        batch_size: Images in a step, on each device.
        val_fraction: Share of the images to hold out if the data has no validation split.
        split_seed: Seed of that split.
        flip: Mirror half of the training images. "auto" does unless that turns one class into another.
        images: The folder of the images, if they are not under the root.
        cache_dir: Where decoded images are kept. By default ~/.cache/rgc_lightning.
        cache_gb: The most that `cache_dir` holds. A larger split is decoded again in each epoch.
        group_copies: Keep exact, resized and recompressed copies of a photo on one side of the split.
        pixel_range: The [low, high] of 16-bit and floating-point images. By default that of the training images.
        legacy: List, decode and split as release 0.1 did. Its checkpoints and studies set this themselves.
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
        flip: Choice = "auto",
        images: str | Path | None = None,
        cache_dir: str | Path | None = None,
        cache_gb: float = 8.0,
        *,
        group_copies: bool = True,
        pixel_range: list[float] | None = None,
        legacy: bool = False,
    ) -> None:
        super().__init__(**taken_by(SplitDataModule, locals()))
        expect_one_of(get_args(Format), format=format)
        self.format = format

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
        return list_boxes(self.root, self.images, self.format, self._is_legacy)

    @override
    def _count_labels(self, samples: list[Sample]) -> Counter[str]:
        return Counter(box.label for sample in samples for box in self.listing.annotations[sample.path].boxes)

    @override
    def _count_usable(self, dataset: BoxSet) -> Counter[str]:
        return Counter(box.label for boxes in dataset.boxes.values() for box in boxes if not box.ignored)

    @override
    def _decoder(self, split: str, decoding: Decoding) -> Letterbox:
        return Letterbox(self.longer_side, decoding)

    @override
    def _create_set(self, split: str, source: Source) -> BoxSet:
        letterbox = self._decoder(split, source.decoder.decoding)
        return BoxSet(source, letterbox, self.listing, self.class_names, training=split == "train")

    @override
    def _check_trainable(self, dataset: BoxSet) -> None:
        if not self._count_usable(dataset):
            raise ValueError(f"The training split of {self.root} has no usable box.")
        if (typical := float(dataset.box_sizes().median())) < _INVISIBLE_BOX and not self._is_legacy:
            enough = math.ceil(self.longer_side * _SMALL_BOX / typical)
            raise ValueError(
                f"At {self.longer_side} px the typical box is {typical:.1f} px long, too small to detect. Raise "
                f"--data.image_size to {enough}, or cut the images into tiles."
            )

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
        if dataset.ignored:
            counts = ", ".join(f"{count:,} of {label!r}" for label, count in dataset.ignored.most_common(5))
            fate = "not trained on" if split == "train" else "neither hits nor misses"
            yield f"  Boxes marked as crowds or as difficult, which are {fate}: {dataset.ignored.total():,} ({counts})."
        if split == "train" and 10 * (small := int((sizes := dataset.box_sizes()).lt(_SMALL_BOX).sum())) > len(sizes):
            yield f"  {small:,} boxes are under {_SMALL_BOX} px at this size. Raise --data.image_size to find them."
        if dataset.undecided:
            frame = "stored pixels, like others here" if dataset.ignores_exif else "upright image"
            yield f"  Turned by EXIF, with boxes taken to be on the {frame}: {examples(dataset.undecided)}."
        faults = (f"In {each.path}, the {each.label!r} from {each.box} {each.problem}" for each in dataset.faults)
        yield from summary.listed(faults, "faulty boxes")
