"""A data set that makes whole batches of images and boxes, ready on the device."""

from collections import Counter
from itertools import groupby
from typing import override

import torch
from torch import Tensor

from rgc_lightning.detection.data.annotations import Box, BoxListing
from rgc_lightning.detection.data.geometry import Fault, is_on_stored_pixels, place_boxes
from rgc_lightning.detection.data.letterbox import Letterbox
from rgc_lightning.devices import send
from rgc_lightning.images import mirror
from rgc_lightning.images.dataset import DecodedSet, Source

Boxes = dict[str, Tensor]
DetectionBatch = tuple[list[Tensor], list[Boxes]]


class BoxSet(DecodedSet):
    """Images [3, H, W] from 0 to 1, each at its own shape, with their targets.

    A target holds "boxes" [N, 4], as corners in the image's pixels, and "labels" [N], which count from 0. "iscrowd" [N]
    marks the boxes that scoring ignores; a set for `training` has none. "scale" [4] takes boxes to the file's pixels.

    Attributes:
        boxes: The usable boxes of each path, in the pixels of the upright file.
        ignored: The number of crowds and difficult objects of each class.
        faults: The boxes that were clipped or left out.
        ignores_exif: Whether some image's shape shows that its boxes were drawn on the stored, unturned pixels.
        undecided: The turned images whose shape cannot show that. They follow `ignores_exif`.
    """

    def __init__(
        self, source: Source, letterbox: Letterbox, listing: BoxListing, class_names: list[str], training: bool
    ) -> None:
        super().__init__(source)
        self._letterbox = letterbox
        self._indices = {name: index for index, name in enumerate(class_names)}
        geometries = source.scan.infos["geometry"][self._rows].tolist()
        self._geometries = {sample.path: each for sample, each in zip(self.samples, geometries, strict=True)}
        self.ignored: Counter[str] = Counter()
        self.boxes: dict[str, list[Box]] = {}
        self.faults: list[Fault] = []
        placings = {
            path: (listing.annotations[path], (width, height), orientation)
            for path, (width, height, orientation) in self._geometries.items()
        }
        on_stored = {path: is_on_stored_pixels(*placing) for path, placing in placings.items()}
        self.ignores_exif = any(on_stored.values())
        self.undecided = [path for path, is_stored in on_stored.items() if is_stored is None]
        on_stored |= dict.fromkeys(self.undecided, self.ignores_exif)
        misfits = {}
        for path, placing in placings.items():
            try:
                boxes, faults = place_boxes(path, *placing, bool(on_stored[path]))
            except ValueError as error:
                misfits[path] = str(error)
            else:
                self.boxes[path] = [box for box in boxes if not (training and box.ignored)]
                self.ignored.update(box.label for box in boxes if box.ignored)
                self.faults += faults
        self._leave_out(misfits)

    def box_sizes(self) -> Tensor:
        """Return the longer side of each box that counts, in pixels of the resized image."""
        return torch.tensor(
            [
                max(right - left, bottom - top) * self._letterbox.size / max(self._geometries[path][:2])
                for path, boxes in self.boxes.items()
                for left, top, right, bottom in (box.corners for box in boxes if not box.ignored)
            ]
        )

    def __getitems__(self, indices: list[int]) -> DetectionBatch:
        images, targets = [], []
        for square, index in zip(self.pixels(indices), indices, strict=True):
            path = self.samples[index].path
            image, factors = self._letterbox.unpack(square, self._geometries[path])
            boxes, scale = self.boxes[path], torch.tensor(factors, dtype=torch.float32)
            corners = torch.tensor([box.corners for box in boxes], dtype=torch.float32).view(-1, 4) / scale
            if self.flip and torch.rand(()) < 0.5:
                image = image.flip(2)
                corners[:, [0, 2]] = image.shape[2] - corners[:, [2, 0]]
            labels = torch.tensor([self._indices[box.label] for box in boxes], dtype=torch.int64)
            ignored = torch.tensor([box.ignored for box in boxes], dtype=torch.int64)
            target = {"boxes": corners, "labels": labels, "iscrowd": ignored, "scale": scale}
            images.append(image)
            targets.append({name: send(value, self.device) for name, value in target.items()})
        return images, targets

    @override
    def _mirror_sample(self) -> tuple[list[Tensor], list[str]]:
        objects = [(index, box) for index, sample in enumerate(self.samples) for box in self.boxes[sample.path]]
        chosen = [objects[number] for number in mirror.choose_sample([box.label for _, box in objects])]
        by_image = {index: [box for _, box in pairs] for index, pairs in groupby(chosen, lambda pair: pair[0])}
        crops = []
        for square, (index, boxes) in zip(self._each_on_host(list(by_image)), by_image.items(), strict=True):
            scale = self._letterbox.size / max(self._geometries[self.samples[index].path][:2])
            for box in boxes:
                left, top, right, bottom = (min(int(value * scale), len(square[0]) - 1) for value in box.corners)
                crops.append(mirror.shrink(square[:, top : bottom + 1, left : right + 1]))
        return crops, [box.label for _, box in chosen]
