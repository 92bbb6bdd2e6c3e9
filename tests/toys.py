"""Small models and data that many tests share."""

import copy

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rgc_lightning import RGCHeadInit

FEATURES, HIDDEN, CLASSES = 8, 24, 4
# With these the head is the paper's closed form, which `oracle` computes independently.
EXACT = {"ridge": 0.1, "calibration": "none", "priors": "uniform", "norm_stats": "running"}


def blobs(rows=120, features=FEATURES, classes=CLASSES, distance=2.0, seed=0):
    centres = distance * torch.randn(classes, features, generator=torch.Generator().manual_seed(99))
    labels = torch.arange(rows) % classes
    return centres[labels] + torch.randn(rows, features, generator=torch.Generator().manual_seed(seed)), labels


def loader(*tensors, batch_size=16, **settings):
    return DataLoader(TensorDataset(*(tensors or blobs())), batch_size, **settings)


def network(outputs=CLASSES, norm=False, **head):
    middle = [nn.BatchNorm1d(HIDDEN)] if norm else []
    body = nn.Sequential(nn.Linear(FEATURES, HIDDEN), *middle, nn.Tanh(), nn.Dropout(0.2))
    return nn.Sequential(body, nn.Linear(HIDDEN, outputs, **head))


class Toy(L.LightningModule):
    """Has no `forward`, like many real modules."""

    def __init__(self, **settings):
        super().__init__()
        self.body, self.head = network(**settings)

    def logits(self, inputs):
        return self.head(self.body(inputs))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.logits(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def trainer(*callbacks, package=L, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return package.Trainer(callbacks=list(callbacks), **{"max_epochs": 0, "accelerator": "cpu", **quiet, **settings})


def closed_form(features, labels, ridge=0.1):
    """Equations 8 and 10 in NumPy."""
    features, labels = np.asarray(features, dtype=np.float64), np.asarray(labels)
    means = np.stack([features[labels == label].mean(0) for label in np.unique(labels)])
    residuals = features - means[np.searchsorted(np.unique(labels), labels)]
    weight = np.linalg.solve(residuals.T @ residuals / len(features) + ridge * np.eye(features.shape[1]), means.T).T
    return weight, -0.5 * (weight * means).sum(1)


@torch.no_grad()
def assert_exact_head(body, head, inputs, labels):
    weight, bias = closed_form(copy.deepcopy(body).eval()(inputs), labels)
    np.testing.assert_allclose(head.weight.flatten(1), weight, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(head.bias, bias, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def accuracy(model, inputs, labels):
    model = copy.deepcopy(model).eval()
    return float((getattr(model, "logits", model)(inputs).argmax(1) == labels).float().mean())


def snapshot(model):
    """Everything about a model that a failed or skipped solve must leave as it was."""
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [(part.training, getattr(part, "momentum", None), len(part._forward_hooks)) for part in model.modules()],
        [parameter.requires_grad for parameter in model.parameters()],
    )


class Stepping(L.LightningModule):
    """Named layers with any step. The learning rate is zero, so the weights stay as the callback left them."""

    def __init__(self, step, **layers):
        super().__init__()
        self.step, self.gain = step, nn.Parameter(torch.ones(()))  # the gain stands for a backbone that trains
        for name, layer in layers.items():
            self.add_module(name, layer)

    def training_step(self, batch, batch_idx):
        return self.step(self, batch[0] * self.gain, *batch[1:])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def start(module, *tensors, batch_size=40, settings=None, **options):
    """Run `RGCHeadInit` and one step in a real Trainer, and return the report."""
    callback = RGCHeadInit(**options)
    settings = {"max_epochs": 1, "max_steps": 1, **(settings or {})}
    trainer(callback, **settings).fit(module, loader(*tensors, batch_size=batch_size))
    return callback.report
