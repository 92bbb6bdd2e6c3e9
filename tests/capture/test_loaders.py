import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_loader
from torch import nn
from torch.utils import data
from torchvision.datasets import Food101

from rgc_lightning import init_head
from rgc_lightning.capture.loaders import known_labels
from rgc_lightning.tasks.task import RunLength
from tests.toys import EXACT, accuracy, assert_exact_head, blobs, loader, network

X, Y = blobs()
ROWS = data.TensorDataset(X, Y)


class Endless(data.IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(X, Y, strict=True))


class Pictures(data.Dataset):
    transform = None

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (8, 8), tuple(200 * np.eye(3, dtype=int)[index % 3] + index))), index % 3


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 16, "sampler": data.SubsetRandomSampler(range(50))},
        {"batch_size": 16, "sampler": list(range(50)) * 2, "drop_last": True},
        {"batch_size": 16, "sampler": data.WeightedRandomSampler([1.0] * 50 + [0.0] * 70, 20)},
        {"batch_sampler": data.BatchSampler(range(50), 7, drop_last=True)},
        {"batch_sampler": [list(range(30)), list(range(30, 50))]},
        {"batch_size": None, "sampler": [list(range(30)), list(range(30, 50))]},
    ],
)
def test_reads_each_of_a_samplers_rows_once_and_no_other(settings):
    model = network()
    assert init_head(model, data.DataLoader(ROWS, **settings), **EXACT).rows == 50
    assert_exact_head(*model, X[:50], Y[:50])


def test_a_loader_that_drops_its_last_batch_only_ever_makes_full_ones():
    def collate(rows):
        assert len(rows) == 16  # as timm's Mixup insists on an even number
        return data.default_collate(rows)

    assert init_head(network(), loader(*blobs(37), drop_last=True, collate_fn=collate)).rows == 37


def test_priors_are_those_that_a_weighted_sampler_gives_the_loss():
    labels = (torch.arange(120) < 12).long()
    sampler = data.WeightedRandomSampler(1 / labels.bincount()[labels], 120)
    for settings, expected in (({"sampler": sampler}, 0.5), ({}, 0.1)):
        model = nn.Linear(8, 2)
        init_head(model, loader(0 * X, labels, **settings), calibration="predictive")
        assert float(model(0 * X).detach().softmax(1)[0, 1]) == pytest.approx(expected)


def test_a_cap_keeps_rare_classes_and_the_true_priors():
    labels = torch.zeros(30_000, dtype=torch.int64)
    labels[-4:] = torch.tensor([1, 1, 2, 3])
    model = nn.Linear(1, 4)
    report = init_head(model, loader(torch.zeros(30_000, 1), labels), max_samples=100, calibration="predictive")
    assert (report.rows, report.absent_classes) == (100, ())
    torch.testing.assert_close(model.bias.softmax(0), labels.bincount() / 30_000, rtol=1e-4, atol=0)


def test_a_cap_shuffles_sorted_rows_whose_labels_are_unknown():
    rows = list(zip(X[Y.argsort()], Y.sort().values, strict=True))
    report = init_head(network(), data.DataLoader(rows, 8), max_samples=30)
    assert (report.rows, report.absent_classes) == (30, ())


def test_an_endless_stream_is_capped():
    assert init_head(network(), data.DataLoader(Endless(), 1000)).rows == 20_000
    assert init_head(network(), data.DataLoader(Endless(), 16), max_samples=50).rows == 50


def test_the_automatic_cap_follows_the_run_and_the_classes():
    assert [RunLength(rows).sample_limit(10) for rows in (100, 10_000, 1e9)] == [2048, 5000, 20_000]
    assert [RunLength(rows).sample_limit(5000) for rows in (100, 1e9)] == [50_000, 100_000]


def test_labels_are_found_through_subsets_and_concatenations():
    nested = data.ConcatDataset([data.Subset(ROWS, [3, 1]), ROWS])
    assert known_labels(nested).tolist() == [3, 1, *Y.tolist()]
    assert known_labels(Pictures()) is None


def test_labels_are_found_where_torchvision_hides_them():
    Path("food-101/images").mkdir(parents=True)
    Path("food-101/meta").mkdir()
    Path("food-101/meta/train.json").write_text('{"pie": ["pie/1"], "soup": ["soup/1", "soup/2"]}')
    assert known_labels(Food101(".")).tolist() == [0, 1, 1]


@pytest.mark.parametrize("settings", [{}, {"use_prefetcher": False}, {"use_multi_epochs_loader": True}])
def test_timms_loaders(settings):
    common = {"num_workers": 0, "persistent_workers": False, "device": torch.device("cpu"), "color_jitter": 0}
    batches = create_loader(Pictures(), (3, 8, 8), 8, is_training=True, **common, **settings)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    assert init_head(model, batches).rows == 30
    assert accuracy(model, *next(iter(batches))) == 1
