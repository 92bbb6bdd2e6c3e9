"""Label new images with a checkpoint."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.images.decode import View
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.ranges import expect
from rgc_lightning.training.inference import FIRST_COLUMNS, find_images, infer, write_predictions


class LabelPrediction(NamedTuple):
    path: Path
    top: list[tuple[str, float]]  # class names with their probabilities, best first; empty if there is an error
    error: str | None


def predict(
    model: ImageClassifier, paths: Sequence[Path], top_k: int = 3, batch_size: int = 32, precision: str | None = None
) -> Iterator[LabelPrediction]:
    """Yield a prediction for each of `paths` in order, on the model's device and by default at its best precision."""
    expect("at least 1", top_k=top_k)
    names = model.label_names

    def rank(pixels: Tensor, _: Any, batch_idx: int) -> Iterator[list[tuple[str, float]]]:
        best = model.predict_step(model.preprocessing.normalise(pixels), batch_idx).topk(min(top_k, len(names)))
        for chances, classes in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            yield [(names[index], chance) for chance, index in zip(chances, classes, strict=True)]

    view = View(model.preprocessing, "exact", model.decoding or Decoding())
    for path, top, error in infer(model, paths, view, rank, batch_size, precision):
        yield LabelPrediction(path, top or [], error)


def predict_to_csv(
    model: ImageClassifier,
    sources: Sequence[str | Path],
    output: Path,
    top_k: int = 3,
    batch_size: int = 32,
    precision: str | None = None,
) -> None:
    """Write a row for each image in `sources`: path, label, probability, the runners-up, and an error."""
    paths, top_k = find_images(sources), min(top_k, model.num_classes)
    runners_up = [f"{column}_{rank}" for rank in range(2, top_k + 1) for column in FIRST_COLUMNS[1:]]
    images: Iterator[Any] = (
        (path, [list(itertools.chain(*top))] if top else [], error)
        for path, top, error in predict(model, paths, top_k, batch_size, precision)
    )
    write_predictions(output, runners_up, len(paths), images)
