"""The RBF SVM and logistic regression, tuned on the validation split."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

MAX_KERNEL_ROWS = 10_000  # a precomputed kernel takes 8 bytes times the square of this


def error(predictions, labels):
    """Return the percentage of wrong predictions."""
    return round(100 * float((np.asarray(predictions) != np.asarray(labels)).mean()), 3)


def climb(evaluate, start, factors):
    """Walk a geometric grid from `start` until no neighbour has a lower validation error.

    Unlike a fixed grid, this cannot stop on an edge. Returns the best settings and every (settings, error) tried.
    """
    tried = {}

    def score(settings):
        key = tuple(f"{value:.3g}" for value in settings.values())
        if key not in tried:
            tried[key] = (settings, evaluate(**settings))
        return tried[key][1]

    best, previous = start, None
    while best != previous:
        previous = best
        for name, factor in factors.items():
            for step in (factor, 1 / factor):
                while score(candidate := best | {name: best[name] * step}) < score(best):
                    best = candidate
    return best, list(tried.values())


def tune_svm(train, val):
    """Search C and gamma on precomputed kernels, which libsvm fits many times faster than raw pixels."""
    inputs, labels = (tensor[:MAX_KERNEL_ROWS] for tensor in train)
    train_distances, val_distances = (torch.cdist(rows, inputs).square() for rows in (inputs, val[0]))

    def evaluate(C, gamma):
        svm = SVC(C=C, kernel="precomputed").fit(_kernel(train_distances, gamma), labels)
        return error(svm.predict(_kernel(val_distances, gamma)), val[1])

    return climb(evaluate, {"C": 4.0, "gamma": 2 / train_distances.mean().item()}, {"gamma": 2, "C": 4})


def svm_predictions(train, inputs, C, gamma):
    """Fit the SVM on `train` and predict `inputs` [N, D], through precomputed kernels."""
    svm = SVC(C=C, kernel="precomputed").fit(_kernel(torch.cdist(train[0], train[0]).square(), gamma), train[1])
    kernels = (_kernel(torch.cdist(chunk, train[0]).square(), gamma) for chunk in inputs.split(2000))
    return np.concatenate([svm.predict(kernel) for kernel in kernels])


def fit_logistic(train, C):
    """Fit multinomial logistic regression on centred inputs, on which L-BFGS converges sooner."""
    model = make_pipeline(StandardScaler(with_std=False), LogisticRegression(alpha=1 / C, max_iter=500))
    return model.fit(train[0].numpy(), train[1].numpy())


def tune_logistic(train, val):
    """Search the inverse penalty C."""
    return climb(lambda C: error(fit_logistic(train, C).predict(val[0].numpy()), val[1]), {"C": 0.03}, {"C": 3})


def _kernel(squared_distances, gamma):
    return (squared_distances * -gamma).exp_().numpy()
