"""A study's results as a terminal table, an HTML page and CSV files."""

import io
from pathlib import Path
from typing import Any

import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rgc_lightning.compare.arms import TITLES
from rgc_lightning.compare.measures import Measure
from rgc_lightning.compare.results import ArmRuns, Summary, verdict
from rgc_lightning.output.pages import write_page
from rgc_lightning.output.spreadsheet import write_csv
from rgc_lightning.runs.settings import nest
from rgc_lightning.training.curve import SECONDS

_COLOURS = {"rand": "#d55e00", "rgc": "#0072b2", "paper": "#009e73", "probe": "#7f7f7f"}
_AXES = {"step": "Steps", SECONDS: "Seconds, the feature pass included"}


def table(summaries: list[Summary]) -> list[list[str]]:
    """Return the header and a row for each arm."""

    def percent(mean: float, deviation: float | None) -> str:
        return f"{100 * mean:.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")

    rows = [["Arm", "Step 0 (%)", "Final (%)", "Steps to RAND's final", "Seconds to it", "Seconds in all"]]
    for each in summaries:
        reached = each.seconds_to_target is not None
        rows.append(
            [
                TITLES[each.arm] + ("" if each.lr is None else f", lr {each.lr:g}"),
                percent(each.initial_score, each.initial_score_std),
                percent(each.final_score, each.final_score_std),
                str(each.steps_to_target) if reached else "never",
                f"{each.seconds_to_target:.1f}" if reached else "never",
                f"{each.seconds:.1f}",
            ]
        )
    return rows


def terminal_table(summaries: list[Summary], measure: Measure) -> str:
    rows = table(summaries)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", verdict(summaries, measure)])


def plot(results: list[ArmRuns], metrics: dict[str, str]) -> Figure:
    """Plot the mean of `metrics`, given with their titles, against steps and seconds, with the range of the seeds."""
    figure = Figure(figsize=(10, 3.4 * len(metrics)), layout="constrained")
    grid = figure.subplots(len(metrics), len(_AXES), sharex="col", sharey="row", squeeze=False)
    for row, metric in zip(grid, metrics, strict=True):
        for axes, (across, title) in zip(row, _AXES.items(), strict=True):
            for runs in results:
                positions, values, colour = runs.means(across), runs.values(metric), _COLOURS[runs.arm]
                axes.plot(positions, runs.means(metric), ".-", color=colour, label=TITLES[runs.arm])
                axes.fill_between(positions, [*map(min, values)], [*map(max, values)], color=colour, alpha=0.2, lw=0)
            axes.set(xlabel=title, ylabel=metrics[metric])
            axes.set_xlim(left=0)
            axes.label_outer()
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
    grid[0, 0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    grid[0, 0].legend(frameon=False, loc="lower right")
    return figure


def write_report(
    folder: Path, results: list[ArmRuns], summaries: list[Summary], measure: Measure, settings: dict[str, Any]
) -> Path:
    """Write summary.csv, curves.csv, curves.png and report.html, and return the last one's path."""
    columns = [name.replace("score", measure.score.removeprefix("val/")) for name in Summary._fields]
    write_csv(folder / "summary.csv", columns, summaries)
    keys = [*_AXES, *measure.curves]
    points = [
        [runs.arm, runs.lr, seed, *(point[key] for key in keys)]
        for runs in results
        for seed, curve in runs.curves.items()
        for point in curve
    ]
    write_csv(folder / "curves.csv", ["arm", "lr", "seed", *keys], points)
    plot(results, {measure.score: measure.curves[measure.score]}).savefig(folder / "curves.png", dpi=110)
    drawing = io.StringIO()
    anonymous = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    plot(results, measure.curves).savefig(drawing, format="svg", metadata=anonymous)
    write_page(
        folder / "report.html",
        "compare/report.html.jinja",
        title=f"RAND against RGC on {Path(settings['data.root']).name}",
        verdict=verdict(summaries, measure),
        score=measure.curves[measure.score],
        table=table(summaries),
        seeds=summaries[0].seeds,
        tuned=summaries[0].lr is not None,
        drawing=drawing.getvalue()[drawing.getvalue().index("<svg") :],
        settings=yaml.safe_dump({key: nest(settings)[key] for key in ("model", "data", "rgc")}, allow_unicode=True),
    )
    return folder / "report.html"
