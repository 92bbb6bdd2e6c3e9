"""The eight tables of the slides, and the time on MNIST.

Settings are chosen on the validation rows. MNIST is then fitted again on all 60,000 rows, as in the slides.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch
import yaml
from sklearn.svm import SVC

from benchmarks.gated_softmax import baselines, datasets, results
from benchmarks.gated_softmax.gated import fit_gated, gated_error, tune_gated
from rgc_lightning.gated_softmax.plot import plot_filters

CANDIDATES = yaml.safe_load(Path(__file__).with_name("candidates.yaml").read_text())
METHODS = ("logistic", "svm", "default-svm", "full", "factored")


def run_baseline(name, method, splits, final):
    inputs, labels = splits["test"]
    tune = {"logistic": baselines.tune_logistic, "svm": baselines.tune_svm}.get(method)
    settings, tried = tune(splits["train"], splits["val"]) if tune else ({}, [])
    start = time.perf_counter()
    if method == "logistic":
        predictions = baselines.fit_logistic(final, **settings).predict(inputs.numpy())
    elif name == "mnist":
        predictions = SVC(cache_size=2000, **settings).fit(final[0].numpy(), final[1].numpy()).predict(inputs.numpy())
    else:
        predictions = baselines.svm_predictions(final, inputs, **settings)
    timing = {"seconds": [_since(start)]} if name == "mnist" else {}
    results.save(name, method, [baselines.error(predictions, labels)], settings=settings, tried=tried, **timing)


def run_gated(name, method, splits, final, seeds, figures):
    candidates = CANDIDATES[name][method]
    settings, model, tried = tune_gated(partial(fit_gated, splits["train"]), candidates, splits["val"])
    errors, seconds = [], []
    for seed in range(seeds):
        start = time.perf_counter()
        if seed or name == "mnist":  # otherwise the search has trained this very model
            model = fit_gated(final, seed=seed, **settings)
        errors.append(gated_error(model, splits["test"]))
        seconds.append(_since(start))
    timing = {"seconds": seconds} if name == "mnist" else {}
    results.save(name, method, errors, settings=settings, tried=tried, **timing)
    if figures:
        plot_filters(model.layer, max_rows=4 if method == "factored" else 10).savefig(
            figures / f"gated-{name}-{method}.png"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="the root that torchvision's MNIST takes")
    parser.add_argument("--rectangles", type=Path, required=True, help="the folder of the two .amat files")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos to cut backgrounds from")
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES, default=datasets.NAMES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=3, help="runs of the chosen gated settings")
    parser.add_argument("--figures", type=Path, help="an existing folder for pictures of the filters")
    args = parser.parse_args()

    torch.set_flush_denormal(True)  # shut gates give denormal gradients, which are slow
    for name in args.sets:
        splits = datasets.load(name, args.mnist, args.rectangles, args.photos)
        final = datasets.join(splits["train"], splits["val"]) if name == "mnist" else splits["train"]
        for method in args.methods:
            if method in CANDIDATES[name]:
                run_gated(name, method, splits, final, args.seeds, args.figures)
            elif method in ("logistic", "svm") or (name, method) == ("mnist", "default-svm"):
                run_baseline(name, method, splits, final)


def _since(start):
    return round(time.perf_counter() - start, 1)


if __name__ == "__main__":
    main()
