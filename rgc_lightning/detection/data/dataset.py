"""A data set that makes whole batches of images and boxes, ready on the device."""

import torch
from torch import Tensor

from rgc_lightning.detection.data.annotations import Box, BoxListing
from rgc_lightning.detection.data.geometry import Fault, is_on_stored_pixels, place_boxes
from rgc_lightning.detection.data.letterbox import Letterbox
from rgc_lightning.devices import send
from rgc_lightning.images.cache import Scan
from rgc_lightning.images.dataset import DecodedSet
from rgc_lightning.images.listing import Sample

Boxes = dict[str, Tensor]
DetectionBatch = tuple[list[Tensor], list[Boxes]]


class BoxSet(DecodedSet[tuple[Tensor, Boxes]]):
    """Images [3, H, W] from 0 to 1, each at its own shape, with their targets.

    A target holds "boxes" [N, 4], as corners in the image's pixels, and "labels" [N], which count from 0. "iscrowd" [N]
    marks the boxes that scoring ignores; a set for `training` has none. "scale" [4] takes boxes to the file's pixels.

    Attributes:
        boxes: The usable boxes of each path, in the pixels of the upright file.
        faults: The boxes that were clipped or left out.
        ignores_exif: Whether some image's shape shows that its boxes were drawn on the stored, unturned pixels.
        undecided: The turned images whose shape cannot show that. They follow `ignores_exif`.
    """

    def __init__(
        self,
        listing: BoxListing,
        samples: list[Sample],
        class_names: list[str],
        letterbox: Letterbox,
        scan: Scan,
        device: torch.device,
        training: bool,
        flip: bool,
    ) -> None:
        super().__init__(listing.folder, samples, letterbox, scan, device)
        self._letterbox, self._flip = letterbox, flip and training
        self._indices = {name: index for index, name in enumerate(class_names)}
        self._geometries = {sample.path: each for sample, each in zip(self.samples, scan.geometries, strict=True)}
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
                self.faults += faults
        self._leave_out(misfits)

    def __getitem__(self, index: int) -> tuple[Tensor, Boxes]:
        images, targets = self.__getitems__([index])
        return images[0], targets[0]

    def __getitems__(self, indices: list[int]) -> DetectionBatch:
        images, targets = [], []
        for square, index in zip(self._pixels(indices), indices, strict=True):
            path = self.samples[index].path
            image, factors = self._letterbox.unpack(square, self._geometries[path])
            boxes, scale = self.boxes[path], torch.tensor(factors, dtype=torch.float32)
            corners = torch.tensor([box.corners for box in boxes], dtype=torch.float32).view(-1, 4) / scale
            if self._flip and torch.rand(()) < 0.5:
                image = image.flip(2)
                corners[:, [0, 2]] = image.shape[2] - corners[:, [2, 0]]
            labels = torch.tensor([self._indices[box.label] for box in boxes], dtype=torch.int64)
            ignored = torch.tensor([box.ignored for box in boxes], dtype=torch.int64)
            target = {"boxes": corners, "labels": labels, "iscrowd": ignored, "scale": scale}
            images.append(image)
            targets.append({name: send(value, self.device) for name, value in target.items()})
        return images, targets
