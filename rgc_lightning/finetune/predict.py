"""Label new images with a checkpoint."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from rgc_lightning.callback.console import say
from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.finetune.data.decode import View
from rgc_lightning.finetune.data.listing import examples, is_image, visible_files
from rgc_lightning.finetune.network import best_precision
from rgc_lightning.finetune.spreadsheet import Cell, write_csv

_AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_FIRST_COLUMNS = ["path", "label", "probability"]


class Prediction(NamedTuple):
    path: Path
    top: list[tuple[str, float]]  # class names with their probabilities, best first; empty if there is an error
    error: str | None


def find_images(sources: Sequence[str | Path]) -> list[Path]:
    """Return the files among `sources`, and the images in the folders among them."""
    paths, passed_over = [], []
    for source in (Path(each).expanduser() for each in sources):
        if not source.exists():
            raise FileNotFoundError(f"{source} does not exist.")
        names = list(visible_files(source)) if source.is_dir() else []
        paths += [source / name for name in names if is_image(name)] if source.is_dir() else [source]
        passed_over += [name for name in names if not is_image(name)]
    if not paths:
        raise ValueError(f"Found no images in {examples(map(str, sources))}.")
    if passed_over:
        say(f"Ignored, as not images: {examples(passed_over)}.")
    return paths


def predict(
    model: ImageClassifier, paths: Sequence[Path], top_k: int = 3, batch_size: int = 32, precision: str | None = None
) -> Iterator[Prediction]:
    """Yield a prediction for each of `paths` in order, on the model's device and by default at its best precision."""
    precision = precision or best_precision(model.network, model.device.type)
    if top_k < 1 or batch_size < 1 or precision not in _AUTOCAST:
        raise ValueError(f"Expected `top_k` and `batch_size` of at least 1, and a `precision` in {list(_AUTOCAST)}.")
    names, dtype = model.eval().label_names, _AUTOCAST[precision]
    decoded = zip(paths, View(model.preprocessing).decode_all(paths), strict=True)
    while batch := list(itertools.islice(decoded, batch_size)):
        ranked: Iterator[tuple[list[float], list[int]]] = iter(())
        if readable := [image.pixels for _, image in batch if image.pixels is not None]:
            images = torch.from_numpy(np.stack(readable)).to(model.device).permute(0, 3, 1, 2)
            with torch.inference_mode(), torch.autocast(model.device.type, dtype, enabled=dtype is not None):
                logits = model(model.preprocessing.normalise(images))
            chances, classes = logits.float().softmax(1).topk(min(top_k, len(names)))
            ranked = zip(chances.tolist(), classes.tolist(), strict=True)
        for path, image in batch:
            top = [] if image.pixels is None else zip(*next(ranked), strict=True)
            yield Prediction(path, [(names[index], chance) for chance, index in top], image.error)


def predict_to_csv(
    model: ImageClassifier,
    sources: Sequence[str | Path],
    output: Path,
    top_k: int = 3,
    batch_size: int = 32,
    precision: str | None = None,
) -> None:
    """Write a row for each image in `sources`: path, label, probability, the runners-up, and an error."""
    if output.is_dir() or (output.exists() and output.stat().st_size and not _holds_predictions(output)):
        raise FileExistsError(f"{output} exists and is not an earlier prediction. Choose another --output.")
    paths = find_images(sources)
    top_k, errors = min(top_k, model.num_classes), []

    def cells(prediction: Prediction) -> list[Cell]:
        if prediction.error:
            errors.append(prediction)
        ranks = itertools.chain.from_iterable(prediction.top or [(None, None)] * top_k)
        return [str(prediction.path), *ranks, prediction.error]

    runners_up = [f"{column}_{rank}" for rank in range(2, top_k + 1) for column in _FIRST_COLUMNS[1:]]
    predictions = predict(model, paths, top_k, batch_size, precision)
    progress = tqdm(predictions, "Predicting", len(paths), leave=False, unit="image", disable=None)
    write_csv(output, [*_FIRST_COLUMNS, *runners_up, "error"], map(cells, progress))
    if len(errors) == len(paths):
        raise ValueError(f"No image could be read. The first is {errors[0].path}: {errors[0].error}.")
    unreadable = f" {len(errors):,} could not be read; see the error column." if errors else ""
    say(f"Wrote {len(paths):,} rows to {output}.{unreadable}")


def _holds_predictions(path: Path) -> bool:
    with path.open(errors="replace") as file:
        header = file.readline().strip().split(",")
    return header[:3] == _FIRST_COLUMNS and header[-1] == "error"
