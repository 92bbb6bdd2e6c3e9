import copy
import itertools
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from rgc_lightning import ClassStatistics, RGCHeadInit, init_head
from tests.accelerator.steps import PRECISIONS
from tests.textures import multi_depth, textures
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
    overlapping = blobs(1000, distance=0.5)  # on separable classes, L-BFGS magnifies rounding errors
    for model in (on_cpu, on_device):
        init_head(model, loader(*overlapping, batch_size=250), **options)
    probabilities = (model.cpu().eval()(overlapping[0]).softmax(1) for model in (on_device, on_cpu))
    torch.testing.assert_close(*probabilities, atol=0.05 if "solver" in options else 1e-3, rtol=0)


def test_a_multi_depth_head_is_the_cpus(device):
    (images, labels), models = textures(48), [multi_depth(), multi_depth().to(device)]
    for model in models:
        init_head(model, loader(images, labels, batch_size=24))
    torch.testing.assert_close(*(model.cpu()(images).softmax(1) for model in models), atol=0.02, rtol=0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_callback_solves_the_head(trainer, precision):
    trainer(RGCHeadInit(), precision=precision).fit(module := Toy(norm=True), loader())
    assert accuracy(module, X, Y) > 0.95


@pytest.mark.on("cuda", "sim-cuda")
@pytest.mark.parametrize("precision", [None, "bf16-mixed", "16-mixed"], ids=["init_head", "bf16", "fp16"])
def test_no_batch_of_the_feature_pass_waits(device, trainer, recorded_waits, precision):
    calls, recorded = itertools.count(), []

    def collate(samples):
        if (call := next(calls)) == 20:
            recorded.append(stack.enter_context(recorded_waits()))
        elif call == 32:
            stack.close()
        return default_collate(samples)

    with ExitStack() as stack:
        batches = loader(X, Y, batch_size=50, collate_fn=collate)
        if precision:
            trainer(RGCHeadInit(max_samples=None), precision=precision).fit(Toy(norm=True), batches)
        else:
            init_head(network(norm=True).to(device), batches, max_samples=None)
    assert recorded == [[]]


@pytest.mark.on("cuda", "sim-cuda")
def test_a_solve_waits_under_20_times(device, recorded_waits):
    model = network(norm=True).to(device)
    with recorded_waits() as waits:
        init_head(model, loader(X, Y, batch_size=100))
    solving = [line for line in waits if Path(line).parent.name in ("gaussian", "tasks")]
    assert 0 < len(solving) < 20, Counter(solving)
    assert len(waits) < 50, Counter(waits)  # with finding the head, and checking it against the loss


def test_a_default_device_changes_nothing(device):
    models = [copy.deepcopy(model := network().to(device)), model]
    batches = list(loader(X, Y, batch_size=500))
    init_head(models[0], batches)
    with torch.device(device):
        init_head(models[1], batches)
    torch.testing.assert_close(*(each[1].weight for each in models))


def test_float64_soft_labels_are_solved_like_their_classes(device):
    models = [copy.deepcopy(model := network().to(device)), model]
    for each, labels in zip(models, (Y, F.one_hot(Y).double()), strict=True):
        init_head(each, loader(X, labels, batch_size=500), ridge=0.1, calibration="none")
    torch.testing.assert_close(*(each[1].weight for each in models), atol=1e-3, rtol=1e-3)


@pytest.mark.on("cuda", "sim-cuda")
def test_the_gradient_of_a_large_fp16_batch_does_not_underflow(trainer):
    classes, callback = 21_841, RGCHeadInit(ridge=0.1, calibration="none")
    module = Toy(outputs=classes)
    for parameter in module.head.parameters():
        torch.nn.init.zeros_(parameter)  # every logit's gradient is then 1 / (1,024 x 21,841), under fp16's least
    trainer(callback, precision="16-mixed").fit(module, loader(X[:1024], Y[:1024], batch_size=1024))
    assert accuracy(module, X[:200], Y[:200]) > 0.95


@pytest.mark.on("sim-cuda")
def test_ranks_reduce_on_the_device_that_nccl_needs_and_gather_less_than_once_a_batch(device, monkeypatch):
    """The other rank is a mirror of this one, behind a backend that takes no CPU tensor."""
    gathered, reduced_on = [], set()

    def gather(values, value):
        gathered.append(value)
        values[:] = value, value

    group = {
        "is_initialized": lambda: True,
        "get_world_size": lambda: 2,
        "get_rank": lambda: 0,
        "get_backend_config": lambda: f"{device.type}:nccl",
        "all_gather_object": gather,
        "all_reduce": lambda tensor: reduced_on.add(tensor.mul_(2).device),
    }
    for name, function in group.items():
        monkeypatch.setattr(torch.distributed, name, function)
    counts = []
    for batch_size in (100, 5):
        init_head(network(), loader(X, Y, batch_size=batch_size))
        counts.append(len(gathered) - sum(counts))
    assert reduced_on == {device}
    assert counts[1] - counts[0] < 0.1 * (200 - 10)  # batches on each rank
