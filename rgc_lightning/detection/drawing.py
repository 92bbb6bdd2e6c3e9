"""Draw boxes on an image file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from rgc_lightning.detection.data.dataset import Boxes
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.photo import read_photo

_COLOURS = ("#0072b2", "#d55e00", "#007a5a", "#a6337c", "#946200", "#5d3fd3", "#c1121f", "#3d3d3d")
_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")  # Pillow's own has no accents


class Detection(NamedTuple):
    """An object, with its corners in the pixels of the upright file."""

    label: str
    probability: float
    xmin: float
    ymin: float
    xmax: float
    ymax: float


def as_detections(found: Boxes, scale: Sequence[float], class_names: list[str]) -> list[Detection]:
    """Name what a model `found`, and take it to the file's pixels by the four factors of `scale`."""
    rows = zip(found["labels"].tolist(), found["scores"].tolist(), found["boxes"].tolist(), strict=True)
    return [
        Detection(class_names[label], score, *(round(at * by, 1) for at, by in zip(corners, scale, strict=True)))
        for label, score, corners in rows
    ]


def draw(
    path: Path,
    decoding: Decoding,
    detections: Sequence[Detection],
    class_names: list[str],
    size: int,
    truth: Sequence[Sequence[float]] = (),
) -> Image.Image:
    """Return the upright image with its longer side at `size`, a colour for each class, and `truth` in white."""
    photo = read_photo(path, size, decoding)
    scale = size / max(photo.size)
    image = photo.image.resize((max(1, round(photo.size[0] * scale)), max(1, round(photo.size[1] * scale))))
    canvas, font = ImageDraw.Draw(image), ImageFont.truetype(_FONT, max(11, size // 70))
    for corners in truth:
        canvas.rectangle([value * scale for value in corners], outline="white")
    for label, probability, *corners in reversed(detections):  # the most confident on top
        colour = _COLOURS[class_names.index(label) % len(_COLOURS)]
        box = [value * scale for value in corners]
        canvas.rectangle(box, outline=colour, width=max(2, size // 400))
        caption, corner = f" {label} {probability:.0%} ", (box[0], box[1])
        canvas.rectangle(canvas.textbbox(corner, caption, font, anchor="lt"), fill=colour)
        canvas.text(corner, caption, "white", font, anchor="lt")
    return image
