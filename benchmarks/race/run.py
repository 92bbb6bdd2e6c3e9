"""Race `solve` and `fit` against the tuned stock script, a cell at a time. It resumes from its results.

OMP_NUM_THREADS=1 taskset -c 0 python -m benchmarks.race.run --data DATA
"""

from functools import partial
from itertools import product

from benchmarks.measuring import data_folder, record, recorded
from benchmarks.race.baseline import best_setting, tune
from benchmarks.race.cells import CELLS, SEEDS
from benchmarks.race.entries import Track, timed

MULTI_DEPTH, SOLVE = {"model.multi_depth": True}, {"preset": "solve"}


def main_entries(track, seed):
    """Return each entry by its name, with ours and the stock script's of one length next to each other."""
    ours = partial(track.ours, seed=seed)
    entries = {"bare loop": track.bare_loop, "probe": track.probe, "multi-depth, solve": partial(ours, SOLVE)}
    for epochs in (1, 3, 10):
        entries[f"stock, {epochs}"] = partial(track.stock, epochs, *best_setting(track.cell, epochs), seed)
        entries[f"multi-depth, {epochs}"] = partial(ours, MULTI_DEPTH | {"trainer.max_epochs": epochs})
    return entries


def further_entries(track, seed):
    """Return our other schedules and heads, and a random head behind our loader."""
    lr, multiplier = best_setting(track.cell, 3)
    random_head = {"init": "rand", "model.lr": lr, "model.head_lr_multiplier": multiplier, "model.rebase_bn": False}
    settings = {
        "our loader, 3": random_head | {"trainer.max_epochs": 3},
        "multi-depth, 20 steps": MULTI_DEPTH | {"trainer.max_steps": 20},
        "multi-depth, 5": MULTI_DEPTH | {"trainer.max_epochs": 5},
        "plain, solve": SOLVE | {"model.multi_depth": False},
        "plain, 20 steps": {"trainer.max_steps": 20},
        **{f"plain, {epochs}": {"trainer.max_epochs": epochs} for epochs in (1, 3, 10)},
    }
    return {name: partial(track.ours, each, seed) for name, each in settings.items()}


def race(track, entries_of):
    tune(track.cell, track.splits)
    warm_up = partial(timed, partial(track.ours, MULTI_DEPTH | {"trainer.max_steps": 1, "model.solve_again": False}))
    for seed in SEEDS:
        for name, entry in entries_of(track, seed).items():
            if (case := f"{track.cell} | {name} | {seed}") in recorded("race"):
                continue
            if warm_up:  # so that no entry pays for imports, for compiling kernels or for a cold disk
                warm_up, _ = None, warm_up()
            model, seconds = timed(entry)
            record("race", case, **seconds, **({} if name == "bare loop" else track.score(model)))


if __name__ == "__main__":
    data = data_folder(__doc__)
    for entries_of, cell in product((main_entries, further_entries), CELLS):
        race(Track(data, cell), entries_of)
