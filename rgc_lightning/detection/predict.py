"""Find objects in new images with a checkpoint."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from rgc_lightning.arguments import expect
from rgc_lightning.console import say
from rgc_lightning.detection.data.letterbox import Letterbox
from rgc_lightning.detection.detector import ObjectDetector
from rgc_lightning.detection.drawing import Detection, as_detections, draw
from rgc_lightning.detection.evaluation import CONFIDENT
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.output.atomic import replacing
from rgc_lightning.training.inference import find_images, infer, write_predictions

_DRAWN_SIZE = 1280
_DRAWN_SUFFIX = ".boxes.jpg"  # added to the whole name, so that no drawing replaces an image or another's drawing


class BoxPrediction(NamedTuple):
    path: Path
    detections: list[Detection]  # the most confident first
    error: str | None


def predict(
    model: ObjectDetector,
    paths: Sequence[Path],
    threshold: float = CONFIDENT,
    batch_size: int = 4,
    precision: str | None = None,
) -> Iterator[BoxPrediction]:
    """Yield the detections of at least `threshold` in each of `paths`, in order."""
    expect("from 0 to 1", threshold=threshold)
    letterbox = Letterbox(model.image_size, model.decoding or Decoding())

    def detect(squares: Tensor, geometries: list[Any], batch_idx: int) -> Iterator[list[Detection]]:
        images, scales = zip(*map(letterbox.unpack, squares, geometries), strict=True)
        for found, scale in zip(model.predict_step((list(images), []), batch_idx), scales, strict=True):
            yield [each for each in as_detections(found, scale, model.label_names) if each.probability >= threshold]

    for path, detections, error in infer(model, paths, letterbox, detect, batch_size, precision):
        yield BoxPrediction(path, detections or [], error)


def predict_to_csv(
    model: ObjectDetector, sources: Sequence[str | Path], output: Path, drawings: Path | None = None, **options: Any
) -> None:
    """Write a row for each detection in `sources`, and each image with its boxes into the folder `drawings`.

    `options` are those of `predict`.
    """
    paths = find_images(sources)
    predictions = predict(model, paths, **options)
    if drawings:
        common = Path(os.path.commonpath([path.parent.resolve() for path in paths]))
        predictions = (_drawn(each, model, drawings, common) for each in predictions)
    write_predictions(output, list(Detection._fields), len(paths), predictions)
    if drawings:
        say(f"Drew the boxes in {drawings}.")


def _drawn(prediction: BoxPrediction, model: ObjectDetector, folder: Path, common: Path) -> BoxPrediction:
    path, detections, error = prediction
    if not error:
        with replacing(folder / path.parent.resolve().relative_to(common) / (path.name + _DRAWN_SUFFIX)) as partial:
            drawing = draw(path, model.decoding or Decoding(), detections, model.label_names, _DRAWN_SIZE)
            drawing.save(partial, "JPEG", quality=90)
    return prediction
