"""A study's results as text, an HTML page and CSV files."""

import io
import itertools
from pathlib import Path

import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rgc_lightning.compare.measures import Measure
from rgc_lightning.compare.results import ArmRuns, Summary, summarise
from rgc_lightning.compare.verdict import Verdict, judge
from rgc_lightning.output.pages import write_page
from rgc_lightning.output.spreadsheet import write_csv
from rgc_lightning.runs.settings import Settings, nest
from rgc_lightning.training.curve import SECONDS

_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#7f7f7f", "#e69f00")  # that colour-blind readers tell apart
_AXES = {"step": "Steps", SECONDS: "Seconds, the feature pass included"}


class Report:
    """Each arm's summary, and a verdict on each arm after the first, which is the baseline."""

    def __init__(self, results: list[ArmRuns], measure: Measure, images: int) -> None:
        self.results, self.measure, self.images = results, measure, images
        self.summaries = [summarise(runs, results[0], measure) for runs in results]
        self.verdicts = [judge(runs, results[0], measure, images) for runs in results[1:]]

    def __str__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", *(verdict.text for verdict in self.verdicts)])

    def write(self, folder: Path, settings: Settings) -> Path:
        """Write the CSV files, curves.png and report.html, and return the last one's path."""
        measure, name = self.measure, self.measure.score.removeprefix("val/")
        write_csv(folder / "summary.csv", [field.replace("score", name) for field in Summary._fields], self.summaries)
        write_csv(folder / "verdict.csv", Verdict._fields, self.verdicts)
        trials = [
            [runs.arm, trial.lr, trial.multiplier, score, int(trial == runs.trial)]
            for runs in self.results
            for trial, score in runs.tried.items()
        ]
        write_csv(folder / "trials.csv", ["arm", "lr", "head_lr_multiplier", f"final_{name}", "chosen"], trials)
        keys = [*_AXES, *measure.curves]
        points = [
            [runs.arm, runs.trial.lr, seed, *(point[key] for key in keys)]
            for runs in self.results
            for seed, curve in runs.curves.items()
            for point in curve
        ]
        write_csv(folder / "curves.csv", ["arm", "lr", "seed", *keys], points)
        self._plot([measure.score]).savefig(folder / "curves.png", dpi=110)
        drawing = io.StringIO()
        anonymous = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        self._plot(list(measure.curves)).savefig(drawing, format="svg", metadata=anonymous)
        write_page(
            folder / "report.html",
            "compare/report.html.jinja",
            title=f"RAND against RGC on {Path(settings['data.root']).name}",
            report=self,
            table=self._table(),
            drawing=drawing.getvalue()[drawing.getvalue().index("<svg") :],
            settings=yaml.safe_dump({key: nest(settings)[key] for key in ("model", "data", "rgc")}, allow_unicode=True),
        )
        return folder / "report.html"

    def _table(self) -> list[list[str]]:
        def spread(*mean_and_deviation: float | None) -> str:
            return " ± ".join(self.measure.format(value) for value in mean_and_deviation if value is not None)

        unit = " (%)" if self.measure.is_share else ""
        rows = [["Arm", f"Step 0{unit}", f"Final{unit}", "Steps to RAND's final", "Seconds to it", "Seconds in all"]]
        for runs, each in zip(self.results, self.summaries, strict=True):
            (_, lr, multiplier), reached = runs.trial, each.seconds_to_target is not None
            rows.append(
                [
                    runs.title + (f", lr {lr:g}" if lr else "") + (f", head x{multiplier:g}" if multiplier else ""),
                    spread(each.initial_score, each.initial_score_std),
                    spread(each.final_score, each.final_score_std),
                    str(each.steps_to_target) if reached else "never",
                    f"{each.seconds_to_target:.1f}" if reached else "never",
                    f"{each.seconds:.1f}",
                ]
            )
        return rows

    def _plot(self, metrics: list[str]) -> Figure:
        """Plot the mean of `metrics` against steps and seconds, with the range of the seeds."""
        figure = Figure(figsize=(10, 3.4 * len(metrics)), layout="constrained")
        grid = figure.subplots(len(metrics), len(_AXES), sharex="col", sharey="row", squeeze=False)
        for row, metric in zip(grid, metrics, strict=True):
            for axes, (across, title) in zip(row, _AXES.items(), strict=True):
                for runs, colour in zip(self.results, itertools.cycle(_COLOURS)):
                    positions, values = runs.means(across), runs.values(metric)
                    axes.plot(positions, runs.means(metric), ".-", color=colour, label=runs.title)
                    lows, highs = [*map(min, values)], [*map(max, values)]
                    axes.fill_between(positions, lows, highs, color=colour, alpha=0.2, lw=0)
                axes.set(xlabel=title, ylabel=self.measure.curves[metric])
                axes.set_xlim(left=0)
                axes.label_outer()
                axes.grid(alpha=0.3)
                axes.spines[["top", "right"]].set_visible(False)
        if self.measure.is_share:
            grid[0, 0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        grid[0, 0].legend(frameon=False)
        return figure
