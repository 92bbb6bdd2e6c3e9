import pytest
import torch

from rgc_lightning import ClassStatistics, RGCHeadInit, init_head
from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.gaussian import FeatureSummary
from tests.photos import fit, metrics, photos
from tests.toys import CLASSES, FEATURES, Toy, accuracy, blobs, loader, network, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
X, Y = blobs(5000)


@pytest.fixture
def forbid_waiting():
    yield lambda: torch.cuda.set_sync_debug_mode("error")
    torch.cuda.set_sync_debug_mode("default")


def test_updates_never_wait_for_the_device(forbid_waiting):
    summary, batch = FeatureSummary(FEATURES, CLASSES, 64, "cuda"), (X.cuda(), Y.cuda())
    forbid_waiting()
    summary.update(*batch)
    torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(summary.statistics.covariance.cpu(), ClassStatistics(8, 4).update(X, Y).covariance)


def test_a_bad_label_is_raised_on_reading_and_spares_the_cuda_context():
    statistics = ClassStatistics(FEATURES, CLASSES).update(X.cuda(), Y.cuda() + 1)
    with pytest.raises(ValueError, match="out of range"):
        _ = statistics.means


def test_the_head_is_the_cpus():
    on_cpu, on_gpu = network(), network().cuda()
    on_gpu.load_state_dict(on_cpu.state_dict())
    for model in (on_cpu, on_gpu):
        init_head(model, loader(X, Y, batch_size=500), ridge=0.1)
    torch.testing.assert_close(on_gpu[1].weight.cpu(), on_cpu[1].weight, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_the_callback(precision):
    module = Toy(norm=True)
    trainer(RGCHeadInit(), accelerator="cuda", devices=1, precision=precision, max_epochs=1).fit(module, loader())
    assert accuracy(module, X, Y) > 0.95


def test_batches_are_made_on_the_gpu_without_waiting(forbid_waiting):
    data = ImageDataModule(photos("data"), 32)
    trainer(accelerator="cuda", devices=1).fit(ImageClassifier("test_resnet", pretrained=False), data)
    batches = data.train_dataloader()
    forbid_waiting()
    assert all(images.is_cuda and labels.is_cuda for images, labels in batches)


def test_fit():
    folder = fit(photos("data"), "--trainer.accelerator", "cuda", "--trainer.precision", "null", "--model.ema", 0.9)
    assert metrics(folder)["initial"]["val/acc"] == 1
