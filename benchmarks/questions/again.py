"""`solve` after 5% more images have been added, against its first time and against an empty cache.

OMP_NUM_THREADS=1 python -m benchmarks.questions.again --data DATA
"""

import tempfile
from pathlib import Path

from benchmarks.measuring import data_folder, record
from benchmarks.questions.runs import features_of, solve
from benchmarks.race.cells import shuffled, write_table
from rgc_lightning.runs.settings import SOLVE_BACKBONE

IMAGES = 1000


def measure(paths, backbone, size, folder):
    def solve_first(count, cache):
        table = write_table({"train": paths[:count]}, folder / "images.csv")
        return solve(table, size, cache, **{"model.backbone": backbone})

    solve_first(64, "warm-up")
    (_, first), (again, second), (afresh, _) = map(solve_first, (IMAGES, len(paths), len(paths)), ("a", "a", "b"))
    ours, theirs = (run.model.network.forward_head(features_of(run)[0]).detach() for run in (again, afresh))
    return {
        "first_cpu_seconds": first["cpu_seconds"],
        "second_cpu_seconds": second["cpu_seconds"],
        "largest_probability_gap": float((ours.softmax(1) - theirs.softmax(1)).abs().max()),
    }


if __name__ == "__main__":
    paths = shuffled(data_folder(__doc__).absolute() / "cartoon7")[: IMAGES + IMAGES // 20]
    for backbone, size in (("resnet18", 224), (SOLVE_BACKBONE, 224)):
        with tempfile.TemporaryDirectory() as folder:
            record("again", f"{backbone}, {size} px", **measure(paths, backbone, size, Path(folder)))
