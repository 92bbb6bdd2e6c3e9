"""Race `solve` and `fit` against the tuned stock script, a cell at a time. It resumes from its results.

OMP_NUM_THREADS=1 taskset -c 0 python -m benchmarks.race.run --data DATA
"""

from functools import partial

from benchmarks.measuring import data_folder, record, recorded
from benchmarks.race.baseline import best_setting, tune
from benchmarks.race.cells import CELLS, SEEDS
from benchmarks.race.entries import Track, timed

MULTI_DEPTH, PLAIN = {"model.multi_depth": True}, {"model.multi_depth": False}


def entries_of(track, seed):
    """Return each entry by its name, with ours and the stock script's of one length next to each other."""
    ours, cell = partial(track.ours, seed=seed), track.cell
    entries = {"probe": track.probe, "multi-depth, solve": partial(ours, {"preset": "solve"})}
    for epochs in (1, 3, 5, 10):
        if epochs != 5:  # the stock script is tuned for the other three
            entries[f"stock, {epochs}"] = partial(track.stock, epochs, *best_setting(cell, epochs), seed)
        entries[f"multi-depth, {epochs}"] = partial(ours, MULTI_DEPTH | {"trainer.max_epochs": epochs})
    lr, multiplier = best_setting(cell, 3)
    random_head = {"init": "rand", "model.lr": lr, "model.head_lr_multiplier": multiplier, "model.rebase_bn": False}
    entries["our loader, 3"] = partial(ours, random_head | {"trainer.max_epochs": 3})
    entries["multi-depth, 20 steps"] = partial(ours, MULTI_DEPTH | {"trainer.max_steps": 20})
    entries["plain, solve"] = partial(ours, PLAIN | {"preset": "solve"})
    entries["plain, 20 steps"] = partial(ours, {"trainer.max_steps": 20})
    return entries | {f"plain, {epochs}": partial(ours, {"trainer.max_epochs": epochs}) for epochs in (1, 3, 10)}


def race(track):
    tune(track.cell, track.splits)
    warm_up = partial(timed, partial(track.ours, MULTI_DEPTH | {"trainer.max_steps": 1}))
    for seed in SEEDS:
        for name, entry in {"bare loop": track.bare_loop, **entries_of(track, seed)}.items():
            if (case := f"{track.cell} | {name} | {seed}") in recorded("race"):
                continue
            if warm_up:  # so that no entry pays for imports, for compiling kernels or for a cold disk
                warm_up, _ = None, warm_up()
            model, seconds = timed(entry)
            record("race", case, **seconds, **({} if name == "bare loop" else track.score(model)))


if __name__ == "__main__":
    data = data_folder(__doc__)
    for cell in CELLS:
        race(Track(data, cell))
