"""Multi-label and regression heads on frozen features of CamVid's tiles, against scikit-learn's.

OMP_NUM_THREADS=1 python -m benchmarks.heads.frozen --data DATA
"""

import time
import warnings

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import average_precision_score, mean_squared_error
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.multiclass import OneVsRestClassifier
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.heads import camvid
from benchmarks.heads.problems import RESNET
from benchmarks.measuring import data_folder, record
from rgc_lightning import init_head

SIZE, BATCH_SIZE = (96, 128), 512
PENALTIES, ALPHAS = np.logspace(-3, 2, 6), np.logspace(0, 4, 9)


@torch.no_grad()
def features_of(images):
    network = timm.create_model(RESNET, pretrained=True, num_classes=0).eval()
    with torch.autocast("cpu", torch.bfloat16):
        return torch.cat([network(batch).float() for batch in images.split(64)])


def solved(features, targets, groups, loss):
    rows, head = TensorDataset(features, targets), torch.nn.Linear(features.shape[1], targets.shape[1])
    rows.groups = groups
    init_head(head, DataLoader(rows, BATCH_SIZE), loss=loss, verbose=False)
    return lambda inputs: head(inputs).detach()


def compare(case, score, features, targets, repeats, **fitters):
    """Record each fitter's least CPU seconds over `repeats` turns, and its score on the test `features`."""
    figures = {}
    for _ in range(repeats):
        for name, fit in fitters.items():
            started = time.process_time()
            predict = fit()
            seconds = min(time.process_time() - started, figures.get(f"{name}_seconds", np.inf))
            figures |= {f"{name}_seconds": seconds, f"{name}_score": float(score(targets, predict(features)))}
    record("heads_frozen", case, **figures)


def main(data):
    warnings.filterwarnings("ignore")
    train, test = (camvid.tiles(data, split, False, SIZE) for split in ("train", "test"))
    features, unseen = (features_of(each.tensors[0]) for each in (train, test))
    shares, unseen_shares = train.tensors[1], test.tensors[1]
    labels, unseen_labels = ((each > camvid.LEAST_SHARE).float() for each in (shares, unseen_shares))
    folds = list(LeaveOneGroupOut().split(features, groups=train.groups))

    logistic = OneVsRestClassifier(LogisticRegressionCV(Cs=PENALTIES, cv=folds, scoring="neg_log_loss"))
    compare(
        "multi-label, groups",
        average_precision_score,
        *(unseen, unseen_labels, 2),
        rgc=lambda: solved(features, labels, train.groups, F.binary_cross_entropy_with_logits),
        peer=lambda: logistic.fit(features.numpy(), labels.numpy()).decision_function,
    )
    for case, groups, ridge in (
        ("regression, groups", train.groups, RidgeCV(ALPHAS, cv=folds, scoring="neg_mean_squared_error")),
        ("regression, rows", None, RidgeCV(ALPHAS)),
    ):
        compare(
            case,
            mean_squared_error,
            *(unseen, unseen_shares, 5),
            rgc=lambda: solved(features, shares, groups, F.mse_loss),
            peer=lambda: ridge.fit(features.numpy(), shares.numpy()).predict,
        )


if __name__ == "__main__":
    main(data_folder(__doc__))
