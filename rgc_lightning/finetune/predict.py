"""Label new images with a checkpoint."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from rgc_lightning.arguments import expect
from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.finetune.multilabel import THRESHOLD
from rgc_lightning.finetune.objective import Top
from rgc_lightning.images.decode import View
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.training.inference import find_images, infer, write_predictions


class LabelPrediction(NamedTuple):
    path: Path
    # The `top_k` classes or the labels from `threshold` up, with their probabilities and best first; or each number.
    top: Top
    error: str | None
    predictions: Tensor | None  # all probabilities or numbers [K], unless there is an error


def predict(
    model: ImageClassifier,
    paths: Sequence[Path],
    top_k: int = 3,
    batch_size: int = 32,
    precision: str | None = None,
    threshold: float = THRESHOLD,
) -> Iterator[LabelPrediction]:
    """Yield a prediction for each of `paths` in order, on the model's device and by default at its best precision."""
    expect("at least 1", top_k=top_k)
    expect("from 0 to 1", threshold=threshold)

    def step(pixels: Tensor, _: Any, batch_idx: int) -> Tensor:
        return model.predict_step(model.preprocessing.normalise(pixels), batch_idx).cpu()

    view, names = View(model.preprocessing, "exact", model.decoding or Decoding()), model.label_names
    for path, found, error in infer(model, paths, view, step, batch_size, precision):
        top = [] if found is None else model.objective.top(found, names, top_k, threshold)
        yield LabelPrediction(path, top, error, found)


def predict_to_csv(
    model: ImageClassifier, sources: Sequence[str | Path], output: Path, top_k: int = 3, **options: Any
) -> None:
    """Write a row for each image in `sources`. `options` are those of `predict`."""
    paths, objective = find_images(sources), model.objective
    images = (
        (path, [] if found is None else [objective.cells(found, top)], error)
        for path, top, error, found in predict(model, paths, top_k, **options)
    )
    write_predictions(output, objective.columns(model.label_names, top_k), len(paths), images)
