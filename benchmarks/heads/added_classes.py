"""Heads that have grown rows, and a cosine head, on frozen ResNet-18 features. Figures are test accuracies.

python -m benchmarks.heads.added_classes --data DATA
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.features import features_of
from benchmarks.heads.problems import RESNET
from benchmarks.measuring import data_folder, record
from benchmarks.splits import images_of
from rgc_lightning import init_head

SETS = {"flowers102": 128, "cifar100": 64}
ORDERS = 5  # of the classes, which decide the added ones
COSINE_SCALE = 16


class Cosine(nn.Linear):
    def forward(self, features):
        return COSINE_SCALE * F.linear(F.normalize(features), F.normalize(self.weight))


def trained(head, features, labels, steps=300):
    optimizer = torch.optim.AdamW(head.parameters(), 3e-3, weight_decay=0.05)
    for rows in torch.randint(len(labels), (steps, 256)):
        optimizer.zero_grad()
        F.cross_entropy(head(features[rows]), labels[rows]).backward()
        optimizer.step()
    return head


def solved(head, features, labels):
    init_head(head := copy.deepcopy(head), [(features, labels)], verbose=False)
    return head


def grown(old, outputs):
    head = nn.Linear(old.in_features, outputs)
    for new, kept in zip(head.parameters(), old.parameters(), strict=True):
        new.data[: len(kept)] = kept.data
    return head


def imprinted(head, features, labels, added):
    """Weight imprinting: each added row is its class's centred mean, at the old rows' length."""
    head = copy.deepcopy(head)
    means = torch.stack([features[labels == label].mean(0) for label in range(head.out_features)[-added:]])
    head.weight.data[-added:] = F.normalize(means - features.mean(0)) * head.weight.data[:-added].norm(dim=1).mean()
    return head


@torch.no_grad()
def accuracy(head, features, labels):
    return 100 * float((head(features).argmax(1) == labels).float().mean())


def add_classes(train, test, added, seed):
    """Return each start's accuracy on the old classes and on the `added` ones."""
    torch.manual_seed(seed)
    order = torch.randperm(classes := int(train[1].max()) + 1)
    (features, labels), (unseen, truth) = ((inputs, order[labels]) for inputs, labels in (train, test))
    is_new, width = labels >= classes - added, features.shape[1]
    head = grown(trained(nn.Linear(width, classes - added), features[~is_new], labels[~is_new]), classes)
    heads = {
        "random": head,
        "imprinted": imprinted(head, features, labels, added),
        "rgc_all_data": solved(head, features, labels),
        "rgc_new_data": solved(head, features[is_new], labels[is_new]),
        "retrained": trained(nn.Linear(width, classes), features, labels),
    }
    sides = {"old": truth < classes - added, "new": truth >= classes - added}
    return {
        f"{name}_{side}": accuracy(each, unseen[rows], truth[rows])
        for name, each in heads.items()
        for side, rows in sides.items()
    }


def measure(name, train, test):
    for added in (20, 1):
        runs = [add_classes(train, test, added, seed) for seed in range(ORDERS)]
        record("heads_added", f"{name}, {added} added", **{key: sum(r[key] for r in runs) / ORDERS for key in runs[0]})
    size = train[0].shape[1], int(train[1].max()) + 1
    heads = {"solved": solved(Cosine(*size), *train), "trained": trained(Cosine(*size), *train)}
    heads["solved_linear"] = solved(nn.Linear(*size), *train)
    record("heads_added", f"{name}, cosine", **{key: accuracy(head, *test) for key, head in heads.items()})


def features_and_labels(data, name):
    images = images_of(data, name, SETS[name], augment=False)
    return [features_of(RESNET, images.dataset(split)) for split in ("train", "test")]


if __name__ == "__main__":
    data = data_folder(__doc__)
    for name in SETS:
        measure(name, *features_and_labels(data, name))
