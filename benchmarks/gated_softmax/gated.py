"""Train and tune the gated softmax through its LightningModule."""

import logging
import warnings

import torch
from lightning import Trainer
from torch.nn import functional as F

from benchmarks.gated_softmax.baselines import error
from rgc_lightning.gated_softmax.classifier import GatedSoftmaxClassifier
from rgc_lightning.gated_softmax.data import row_loader

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def fit_gated(train, epochs, batch_size=None, precision="32-true", start=None, seed=0, **options):
    """Return a trained classifier. `start` is the (weight, bias) of a linear head on centred inputs."""
    torch.manual_seed(seed)
    model = GatedSoftmaxClassifier(train[0].shape[1], int(train[1].max()) + 1, **options)
    if start is not None:
        model.layer.start_from_linear(*start)
    trainer = Trainer(accelerator="cpu", max_epochs=epochs, precision=precision, barebones=True)
    trainer.fit(model, row_loader(train, batch_size, shuffle=True))
    return model.eval()


@torch.no_grad()
def logits(model, inputs):
    """Return the logits [N, C] of `inputs` [N, D]."""
    return torch.cat([model(chunk) for chunk in inputs.split(1000)])


def gated_error(model, rows):
    """Return the percentage of `rows` that `model` gets wrong."""
    return error(logits(model, rows[0]).argmax(dim=1), rows[1])


def tune_gated(fit, candidates, val):
    """Return the settings of lowest validation error, their model, and every (settings, error) tried.

    The validation loss breaks ties, which are common on 200 rows.
    """
    models = [fit(**settings) for settings in candidates]
    scores = [(gated_error(model, val), F.cross_entropy(logits(model, val[0]), val[1]).item()) for model in models]
    best = scores.index(min(scores))
    tried = [(settings, score[0]) for settings, score in zip(candidates, scores, strict=True)]
    return candidates[best], models[best], tried
