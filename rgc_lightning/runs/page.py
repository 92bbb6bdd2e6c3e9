"""A run's report.html."""

import csv
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rgc_lightning.finetune.ranking import RANKING
from rgc_lightning.finetune.solve_only import SUSPECTS
from rgc_lightning.images.thumbnails import read_thumbnails
from rgc_lightning.output import charts
from rgc_lightning.output.pages import as_base64, write_page
from rgc_lightning.output.spreadsheet import unguarded
from rgc_lightning.runs.folder import PAGE, score_of
from rgc_lightning.runs.result import Result, is_share, title_of

if TYPE_CHECKING:
    from rgc_lightning.runs.run import Run

_PICTURES = 18  # in each gallery


class Suspect(NamedTuple):
    path: str
    label: str
    suggested: str
    probability: float  # that the label is wrong


def top_suspects(folder: Path, most: int) -> list[Suspect]:
    """Return the first rows of suspects.csv that suggest another label than the given one."""
    doubted = (row for row in _read_csv(folder / SUSPECTS) if row["suggested"] != row["label"])
    rows = itertools.islice(doubted, most)
    return [Suspect(row["path"], row["label"], row["suggested"], float(row["probability"])) for row in rows]


def write_report_page(run: "Run", result: Result, points: list[dict[str, float]], commands: list[str]) -> None:
    """Write the page of `result`, with the curve of the validations in `points` and the `commands` to go on with."""
    suspects, data = top_suspects(run.folder, _PICTURES), run.datamodule
    paths = [suspect.path for suspect in suspects]
    pictures = read_thumbnails(data.listing.folder, paths, run.model.decoding) if suspects else []
    facts = [run.settings.get("data.root"), run.settings.get("model.backbone")]
    if preprocessing := getattr(run.model, "preprocessing", None):
        facts.append(f"{preprocessing.size} px")
    ranking = list(_read_csv(run.folder / RANKING))
    keys = [key for key in (score_of(run.model), "val/loss") if len(points) > 1 and key in points[-1]]
    write_page(
        run.folder / PAGE,
        "runs/report.html.jinja",
        title=run.folder.name,
        facts=list(filter(None, facts)),
        result=result,
        curves=[_curve(key, points, result.step) for key in keys],
        ranking_columns=[name.replace("_", " ") for row in ranking[:1] for name in row],
        ranking=[list(map(_rounded, row.values())) for row in ranking],
        suspects=list(zip(suspects, map(as_base64, pictures), strict=True)),
        commands=commands,
        **(result.evaluation.page_values(_PICTURES) if result.evaluation else {}),
    )


def _curve(key: str, points: list[dict[str, float]], marked_step: int | None) -> charts.Chart:
    title, scale = (f"{title_of(key)}, %", 100) if is_share(key) else (title_of(key), 1)
    return charts.curve(title, [(each["step"], scale * each[key]) for each in points if key in each], marked_step)


def _read_csv(path: Path) -> Iterator[dict[str, str]]:
    """Yield the rows of a file from `write_csv`, if it exists."""
    if path.exists():
        with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            for row in csv.DictReader(file):
                yield {column: unguarded(cell) for column, cell in row.items()}


def _rounded(cell: str) -> Any:
    with suppress(ValueError):
        return f"{number:,.0f}" if abs(number := float(cell)) >= 1000 else number
    return cell
