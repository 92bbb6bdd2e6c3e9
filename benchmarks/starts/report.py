"""Print the grid's tables from results/starts.csv, and draw its plot.

python -m benchmarks.starts.report
"""

import itertools
import math
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean, median, mode, stdev
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.starts.grid import SEEDS
from benchmarks.starts.trials import read_trials

PLOT = Path(__file__).parents[2] / "docs/images/starts.png"
ARMS = {
    "RAND 10x": ("rand10",),
    "Tuned RAND": ("rand1", "rand10", "rand100"),
    "Probe first": ("probe",),
    "Paper's RGC": ("paper",),
    "RGC": ("rgc",),
}
COLOURS = {"Tuned RAND": "#d55e00", "Probe first": "#009e73", "Paper's RGC": "#999999", "RGC": "#0072b2"}
TARGET_STEPS = 100


class Outcome(NamedTuple):
    tests: list[float]
    seconds: float

    @property
    def test(self):
        return mean(self.tests)


def outcome(trials, starts, seeds):
    """Return how the setting with the best validation did on the test split, or None if a seed is missing."""
    tuning = [trial for trial in trials if trial.start in starts and trial.seed == SEEDS[0]]
    best = max(tuning, key=lambda trial: trial.val, default=None)
    runs = [trial for trial in trials if best and trial[:2] == best[:2]]
    return Outcome([run.test for run in runs], median(run.seconds for run in runs)) if len(runs) >= seeds else None


def outcomes():
    """Return them by hardware, data set, backbone, size, batch and optimiser; then by steps; then by arm."""
    found = defaultdict(dict)
    for cell, trials in sorted(read_trials().items()):
        arms = {arm: outcome(trials, starts, len(SEEDS) if cell.steps else 1) for arm, starts in ARMS.items()}
        found[cell[:-1]][cell.steps] = {arm: each for arm, each in arms.items() if each}
    return found


def main_grid(pairs):
    """Return those with the most common hardware, size, batch and optimiser."""
    usual = mode((pair[0], *pair[3:]) for pair in pairs)
    return [pair for pair in pairs if (pair[0], *pair[3:]) == usual]


def lead(arms):
    """Return RGC's lead over tuned RAND and its standard error. Seeds pair up: they share batches and crops."""
    gaps = [ours - theirs for ours, theirs in zip(arms["RGC"].tests, arms["Tuned RAND"].tests, strict=True)]
    return mean(gaps), stdev(gaps) / math.sqrt(len(gaps))


def speedup(budgets):
    """Return tuned RAND's seconds for 100 steps over RGC's to the same accuracy, interpolated between its budgets."""
    target = budgets[TARGET_STEPS]["Tuned RAND"]
    runs = sorted((arms["RGC"] for arms in budgets.values() if "RGC" in arms), key=lambda run: run.seconds)
    for short, enough in itertools.pairwise([None, *runs]):
        if enough.test >= target.test:
            needless = (enough.test - target.test) / (enough.test - short.test) if short else 0
            return target.seconds / (enough.seconds - needless * (enough.seconds - (short or enough).seconds))
    return 0.0


def print_tables(found):
    print("| Data | Backbone | Steps |", " | ".join(ARMS), "| Lead |")
    for (_, dataset, backbone, size, _, optimizer), budgets in found.items():
        for steps, arms in budgets.items():
            if {"RGC", "Tuned RAND"} <= arms.keys():
                cells = [f"{arms[arm].test:.1f}" if arm in arms else "" for arm in ARMS]
                name = f"{backbone}, {size} px, {optimizer}"
                print(
                    f"| {dataset} | {name} | {steps} |", " | ".join(cells), "| {:+.1f} ± {:.1f} |".format(*lead(arms))
                )
    speedups = {
        pair: speedup(budgets) for pair, budgets in found.items() if "Tuned RAND" in budgets.get(TARGET_STEPS, {})
    }
    for pair, factor in speedups.items():
        print(*pair, f"{factor:.1f}x sooner")
    print(f"Median of the main grid: {median(speedups[pair] for pair in main_grid(speedups)):.1f}x")


def plot(found):
    pairs = {pair[1:3]: budgets for pair, budgets in found.items() if pair in main_grid(found)}
    datasets, backbones = ([name for name, _ in Counter(names).most_common()] for names in zip(*pairs, strict=True))
    figure = Figure(figsize=(3 * len(datasets), 2.3 * len(backbones) + 0.6), layout="constrained")
    panels = figure.subplots(len(backbones), len(datasets), squeeze=False)
    for row, backbone in zip(panels, backbones, strict=True):
        for axes, dataset in zip(row, datasets, strict=True):
            budgets = pairs.get((dataset, backbone), {})
            axes.set_visible(bool(budgets))
            for arm, colour in COLOURS.items():
                if runs := [arms[arm] for steps, arms in budgets.items() if steps and arm in arms]:
                    axes.plot(
                        [run.seconds for run in runs], [run.test for run in runs], "o-", c=colour, ms=4, label=arm
                    )
            if start := budgets.get(0, {}).get("RGC"):
                axes.plot(start.seconds, start.test, "*", c=COLOURS["RGC"], ms=9, label="RGC with no steps")
            axes.set(xscale="log", title=f"{dataset}, {backbone.split('_patch')[0].removesuffix('_100')}")
            axes.title.set_size(10)
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
    legend = {line.get_label(): line for axes in panels.flat for line in axes.lines}
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.supxlabel("Seconds of a whole run, the feature pass included", size=10)
    figure.supylabel("Test accuracy (%)", size=10)
    figure.savefig(PLOT, dpi=90)


if __name__ == "__main__":
    print_tables(results := outcomes())
    plot(results)
