import copy

import pytest
import torch

from rgc_lightning import ClassStatistics, RGCHeadInit, init_head
from tests.accelerator.steps import PRECISIONS
from tests.toys import CLASSES, FEATURES, Toy, accuracy, blobs, loader, network

X, Y = blobs(2000)


def test_statistics_are_the_cpus(device):
    on_cpu, on_device = (ClassStatistics(FEATURES, CLASSES).update(X.to(each), Y.to(each)) for each in ("cpu", device))
    torch.testing.assert_close(on_device.covariance.cpu(), on_cpu.covariance)


@pytest.mark.on("cuda", "sim-cuda")
def test_statistics_never_wait_and_a_bad_label_is_raised_on_reading(device, recorded_waits):
    features, labels = X.to(device), Y.to(device)
    statistics = ClassStatistics(FEATURES, CLASSES).update(features, labels)
    with recorded_waits() as waits:
        statistics.update(features, labels + 1)
    assert waits == []
    with pytest.raises(ValueError, match="out of range"):
        _ = statistics.means


@pytest.mark.parametrize("options", [{}, {"ridge": 0.1}, {"solver": "logistic"}])
def test_the_head_is_the_cpus(device, options):
    on_device = copy.deepcopy(on_cpu := network()).to(device)
    for model in (on_cpu, on_device):
        init_head(model, loader(X, Y, batch_size=500), **options)
    torch.testing.assert_close(*(model.cpu().eval()(X).softmax(1) for model in (on_device, on_cpu)), atol=0.01, rtol=0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_callback_solves_the_head(trainer, precision):
    trainer(RGCHeadInit(), precision=precision).fit(module := Toy(norm=True), loader())
    assert accuracy(module, X, Y) > 0.95
