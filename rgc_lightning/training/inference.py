"""Run a model over image files, into a CSV."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgc_lightning.arguments import expect, expect_one_of
from rgc_lightning.console import progress, say
from rgc_lightning.devices import send
from rgc_lightning.images.decode import Decoder
from rgc_lightning.images.listing import examples, is_image, visible_files
from rgc_lightning.output.spreadsheet import Cell, write_csv
from rgc_lightning.training.module import FineTuneModule

_AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_PREDICTIONS_HEADER = re.compile(r'path,(label,"?probability|"?predicted_).*,error')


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


def infer[Result](
    model: FineTuneModule,
    paths: Sequence[Path],
    decoder: Decoder,
    step: Callable[[Tensor, list[Any], int], Iterable[Result]],
    batch_size: int,
    precision: str | None,
) -> Iterator[tuple[Path, Result | None, str | None]]:
    """Yield each of `paths` in order with its result or its error.

    `step` takes uint8 [B, 3, side, side] on the model's device, their geometries and the batch's index to a result for
    each image. By default it runs at the model's best precision.
    """
    expect("at least 1", batch_size=batch_size)
    precision = precision or model.best_precision(model.device)
    expect_one_of(tuple(_AUTOCAST), precision=precision)
    model.eval()
    dtype, decoded = _AUTOCAST[precision], zip(paths, decoder.decode_all(paths), strict=True)
    for batch_idx, batch in enumerate(iter(lambda: list(itertools.islice(decoded, batch_size)), [])):
        results: Iterator[Result] = iter(())
        if readable := [image.pixels for _, image in batch if image.pixels is not None]:
            pixels = send(torch.from_numpy(np.stack(readable)), model.device).permute(0, 3, 1, 2)
            geometries = [image.geometry for _, image in batch if image.pixels is not None]
            with torch.inference_mode(), torch.autocast(model.device.type, dtype, enabled=dtype is not None):
                results = iter(list(step(pixels, geometries, batch_idx)))
        for path, image in batch:
            yield path, None if image.pixels is None else next(results), image.error


def write_predictions(
    output: Path, columns: list[str], count: int, images: Iterable[tuple[Path, Sequence[Sequence[Cell]], str | None]]
) -> None:
    """Write the rows of `count` images between their path and their error. An image with no row gets a blank one."""
    if output.is_dir() or (output.exists() and output.stat().st_size and not _holds_predictions(output)):
        raise FileExistsError(f"{output} exists and is not an earlier prediction. Choose another --output.")
    errors, written = [], 0

    def rows() -> Iterator[list[Cell]]:
        nonlocal written
        for path, found, error in progress(images, "Predicting", count, "images"):
            if error:
                errors.append(f"{path}: {error}")
            for cells in found or [[None] * len(columns)]:
                written += 1
                yield [str(path), *cells, error]
        if len(errors) == count:  # raised while the rows are written, so that an earlier output stays
            raise ValueError(f"No image could be read. The first is {errors[0]}.")

    write_csv(output, ["path", *columns, "error"], rows())
    unreadable = f" {len(errors):,} could not be read; see the error column." if errors else ""
    say(f"Wrote {written:,} rows to {output}.{unreadable}")


def _holds_predictions(path: Path) -> bool:
    with path.open(errors="replace") as file:
        header = file.readline().strip()
    return bool(_PREDICTIONS_HEADER.fullmatch(header))
