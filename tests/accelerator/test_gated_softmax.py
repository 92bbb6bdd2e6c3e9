import pytest
import torch

from rgc_lightning.gated_softmax.classifier import GatedSoftmaxClassifier
from rgc_lightning.gated_softmax.data import row_loader
from tests.accelerator.steps import PRECISIONS, WaitsInSteps
from tests.toys import CLASSES, FEATURES, blobs

INPUTS, LABELS = blobs()
ROWS = INPUTS.sigmoid(), LABELS


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_gated_softmax_is_pretrained_and_trained(trainer, precision):
    model = GatedSoftmaxClassifier(FEATURES, CLASSES, 6, lr=0.2, dropout=0.05, pretrain_steps=3)
    run = trainer(precision=precision, max_epochs=4, check_val_every_n_epoch=4)
    run.fit(model, row_loader(ROWS, 30), row_loader(ROWS, None))
    assert run.callback_metrics["val/acc"] > 0.9


def test_pretrained_factors_are_broadcast_from_the_cpu(trainer):
    model, run, sent = GatedSoftmaxClassifier(FEATURES, CLASSES, 6, 4, pretrain_steps=1), trainer(max_epochs=1), []
    run.strategy.broadcast = lambda value, src=0: sent.append(value) or value
    run.fit(model, row_loader(ROWS, None))
    (state,) = (each for each in sent if isinstance(each, dict))
    assert {tensor.device for tensor in state.values()} == {torch.device("cpu")}


@pytest.mark.on("cuda", "sim-cuda")
def test_a_training_step_never_waits(trainer, recorded_waits):
    watch = WaitsInSteps(recorded_waits)
    run = trainer(watch, precision="16-mixed", max_epochs=1, enable_progress_bar=True)
    run.fit(GatedSoftmaxClassifier(FEATURES, CLASSES, 6, dropout=0.1), row_loader(ROWS, 20))
    assert watch.waits == []
