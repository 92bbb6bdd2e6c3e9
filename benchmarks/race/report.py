"""Print the race's tables, and draw docs/images/race.png.

python -m benchmarks.race.report
"""

import json
import math
from collections import defaultdict
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.measuring import RESULTS
from benchmarks.race.cells import CELLS, ON_GPU

SCHEDULES = ("solve", "1", "3", "5", "10")
CLOCK = "seconds" if ON_GPU else "cpu_seconds"  # on one core they are the same, but for other processes


class Entry(NamedTuple):
    """The mean over seeds."""

    seconds: float
    hits: np.ndarray  # for each test image

    @property
    def accuracy(self):
        return 100 * self.hits.mean()


def read():
    """Return each cell's entries by name, from the machine that has run the most."""
    runs = defaultdict(lambda: defaultdict(list))
    for name in ("race", "race_fastai"):
        machines = json.loads((RESULTS / f"{name}.json").read_text()) if (RESULTS / f"{name}.json").exists() else {}
        for case, run in max(machines.values(), key=len, default={}).items():
            cell, entry, _ = case.split(" | ")
            hits = np.unpackbits(np.frombuffer(bytes.fromhex(run.get("hits", "")), np.uint8))[: run.get("images")]
            runs[cell][entry].append((run[CLOCK], hits))
    return {
        cell: {
            name: Entry(*(np.mean(part, 0) for part in zip(*seeds, strict=True)))
            for name, seeds in runs[str(cell)].items()
        }
        for cell in CELLS
        if "multi-depth, 10" in runs[str(cell)]
    }


def error(hits):
    return 100 * hits.std(ddof=1) / math.sqrt(len(hits))


def ours(entries, head="multi-depth", schedules=SCHEDULES):
    return {each: entries[f"{head}, {each}"] for each in schedules if f"{head}, {each}" in entries}


def stock(entries):
    return {each: entries[f"stock, {each}"] for each in ("1", "3", "10")}


def first_to_reach(schedules, goal):
    return next((name for name, each in schedules.items() if each.accuracy >= goal.accuracy - error(goal.hits)), None)


def title(cell):
    return f"{cell.dataset}, {cell.network}" + f", {cell.size} px" * (cell.size != CELLS[0].size) + " †" * cell.held_out


def show(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print()


def main_table(cells):
    rows, factors, leads = [], [], []
    for cell, entries in cells.items():
        goal, own = entries["stock, 10"], ours(entries)
        theirs, reached = stock(entries)[first_to_reach(stock(entries), goal)], first_to_reach(own, goal)
        factors.append(theirs.seconds / own[reached].seconds if reached else math.nan)
        leads.append(own["10"].accuracy - goal.accuracy)
        scores = [f"{own[each].accuracy:.1f}" if each in own else "" for each in SCHEDULES]
        scores = [f"**{score}**" if each == reached else score for each, score in zip(SCHEDULES, scores, strict=True)]
        times = f"{theirs.seconds:.0f} / {own[reached].seconds:.1f}" if reached else "missed"
        lead = f"{leads[-1]:+.1f} ± {error(own['10'].hits - goal.hits):.1f}"
        rows.append([title(cell), f"{goal.accuracy:.1f}", *scores, times, f"{factors[-1]:.1f}", lead])
    show(["Cell", "Stock, 10", "`solve`", *SCHEDULES[1:], "Seconds", "Sooner by", "Lead at 10"], rows)
    for name, is_held_out in (("All", (False, True)), ("Tuning", (False,)), ("Held-out", (True,))):
        chosen = [place for place, cell in enumerate(cells) if cell.held_out in is_held_out]
        hit = [factors[place] for place in chosen if not math.isnan(factors[place])]
        if hit:
            lead = fmean(leads[place] for place in chosen)
            print(f"{name}: {geometric_mean(hit):.1f}x in {len(hit)} of {len(chosen)} cells, {lead:+.1f} points.\n")


def solve_table(cells):
    rows = []
    for cell, entries in cells.items():
        solve, probe = entries["multi-depth, solve"], entries["probe"]
        loader = entries.get("our loader, 3")
        row = [title(cell), f"{solve.seconds / entries['bare loop'].seconds:.2f}", f"{probe.accuracy:.1f}"]
        row.append(f"{entries['stock, 3'].seconds / loader.seconds:.2f}" if loader else "")
        for head in ("multi-depth", "plain"):
            fits, start = ours(entries, head, ("20 steps", "1", "3", "10")), entries.get(f"{head}, solve")
            row += [f"{start.accuracy:.1f}" if start else ""] * (head == "plain")
            row.append(
                f"{min(each.accuracy for each in fits.values()) - start.accuracy:+.1f}" if len(fits) == 4 else ""
            )
        row.append(f"{entries['plain, 10'].accuracy:.1f}" if "plain, 10" in entries else "")
        rows.append(row)
    header = [
        "Cell",
        "`solve` / bare loop",
        "Probe",
        "Loader",
        "Worst fit",
        "Plain `solve`",
        "Its worst fit",
        "Plain, 10",
    ]
    show(header, rows)
    for cell, entries in cells.items():
        if peer := entries.get("fastai, 10"):
            reached = first_to_reach(ours(entries), peer)
            own = f"{reached} in {ours(entries)[reached].seconds:.1f} s" if reached else "missed"
            print(f"{title(cell)}: fastai {peer.accuracy:.1f} in {peer.seconds:.0f} s; ours {own}")


def draw(cells):
    figure = Figure((13, 2.7 * math.ceil(len(cells) / 5) + 0.4), dpi=90, layout="constrained")
    for place, (cell, entries) in enumerate(cells.items(), 1):
        axes = figure.add_subplot(math.ceil(len(cells) / 5), 5, place)
        lines = {
            "solve, then fit for 1, 3, 5 and 10 epochs": (ours(entries).values(), "o-", "#0b62a4"),
            "Tuned Lightning + timm script: 1, 3 and 10 epochs": (stock(entries).values(), "s-", "#d9730d"),
            "scikit-learn probe": ([entries["probe"]], "^", "#666666"),
        }
        for label, (points, style, colour) in lines.items():
            pairs = zip(*((each.seconds, each.accuracy) for each in points), strict=True)
            axes.plot(*pairs, style, color=colour, markersize=4, label=label if place == 1 else None)
        axes.axhline(entries["stock, 10"].accuracy, color="#d9730d", linestyle=":", linewidth=1)
        axes.set(xscale="log", xlim=(1.5, 300), xticks=[3, 10, 30, 100], xticklabels=[3, 10, 30, 100])
        axes.set_title(title(cell), fontsize=9)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Seconds, from image files to a model", fontsize=11)
    figure.supylabel("Test accuracy (%)", fontsize=11)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(RESULTS.parents[1] / "docs/images/race.png")


if __name__ == "__main__":
    cells = read()
    main_table(cells)
    solve_table(cells)
    draw(cells)
