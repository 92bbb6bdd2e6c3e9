"""suspects.csv against cleanlab on flipped labels, with the same features. It needs `pip install cleanlab`.

OMP_NUM_THREADS=1 python -m benchmarks.questions.labels --data DATA
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from benchmarks.measuring import data_folder, record
from benchmarks.questions.runs import features_of, read_rows, solve, write_rows
from benchmarks.race.cells import shuffled
from benchmarks.race.entries import timed
from rgc_lightning.finetune.held_out import HELD_OUT

SETS, IMAGES = ("flowers102/train", "cartoon7", "cifar100/train"), 1020


def cleanlab_doubts(features, labels):
    """Choose the penalty by the 5-fold log loss, and score each label on those folds' probabilities."""
    from cleanlab.rank import get_label_quality_scores

    folds = {"cv": StratifiedKFold(5, shuffle=True, random_state=0), "method": "predict_proba"}
    tried = [
        cross_val_predict(LogisticRegression(alpha=0.1**power), features, labels, **folds) for power in range(-3, 2)
    ]
    return -get_label_quality_scores(labels, min(tried, key=partial(log_loss, labels)))


def measure(paths, share, folder):
    random, names = np.random.default_rng(0), sorted({path.parent.name for path in paths})
    wrong = {str(paths[index]) for index in random.choice(len(paths), round(share * len(paths)), replace=False)}
    shifts = [random.integers(1, len(names)) * (str(path) in wrong) for path in paths]
    labels = [
        names[(names.index(path.parent.name) + shift) % len(names)] for path, shift in zip(paths, shifts, strict=True)
    ]
    table = write_rows(folder / "images.csv", [(*row, "train") for row in zip(paths, labels, strict=True)])
    run, _ = solve(table, 128, **{"model.backbone": "resnet18.a1_in1k"})
    listed = [row["path"] in wrong for row in read_rows(run.folder / "suspects.csv")]
    assert sum(listed) == len(wrong)
    _, features, images = features_of(run)
    _, ours = timed(lambda: HELD_OUT["multiclass"](features, images.targets, images.groups, names).suspects())
    doubts, theirs = timed(partial(cleanlab_doubts, features.numpy(), images.targets.numpy()))
    return {
        "average_precision": 100 * average_precision_score(listed, -np.arange(len(listed))),
        "cleanlab": 100 * average_precision_score([each.path in wrong for each in images.samples], doubts),
        "cpu_seconds": ours["cpu_seconds"],
        "cleanlab_cpu_seconds": theirs["cpu_seconds"],
    }


if __name__ == "__main__":
    data = data_folder(__doc__).absolute()
    for dataset in SETS:
        with tempfile.TemporaryDirectory() as folder:
            for share in (0.05, 0.2):
                figures = measure(shuffled(data / dataset)[:IMAGES], share, Path(folder))
                record("labels", f"{dataset.partition('/')[0]}, {share:.0%} flipped", **figures)
