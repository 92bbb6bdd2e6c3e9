from pathlib import Path

import pytest
import torch

import rgc_lightning
from rgc_lightning import RGCHeadInit
from tests.accelerator.steps import PRECISIONS, WaitsInSteps
from tests.scenes import TINY, coco_folder


@pytest.fixture
def detection():
    pytest.importorskip("matplotlib")
    return pytest.importorskip("rgc_lightning.detection")


def tiny(detection, architecture):
    if architecture == "detr":
        pytest.importorskip("transformers", "5.27")
    return detection.ObjectDetector(architecture, pretrained=False, image_size=64, **TINY[architecture])


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [
        *(("fcos", each) for each in PRECISIONS),
        ("faster_rcnn", "16-mixed"),
        ("retinanet", "32-true"),
        ("detr", "bf16-mixed"),
    ],
)
def test_a_detector_is_solved_trained_and_scored(trainer, detection, architecture, precision):
    model, callback = tiny(detection, architecture), RGCHeadInit()
    run = trainer(callback, precision=precision, max_epochs=1, limit_val_batches=0)
    run.fit(model, data := detection.DetectionDataModule(coco_folder(count=5), batch_size=2))
    assert len(callback.report.heads) == (1 if architecture == "detr" else 2)  # with the box layer
    assert callback.report.status == "solved"
    assert torch.isfinite(run.callback_metrics["train/loss"])
    pytest.importorskip("faster_coco_eval")
    assert 0 <= trainer(precision=precision).validate(model, data, verbose=False)[0]["val/map_50"] <= 1


@pytest.mark.on("cuda", "sim-cuda")
@pytest.mark.parametrize("architecture", ["faster_rcnn", "detr"])
def test_only_the_detection_libraries_wait_in_a_step(trainer, recorded_waits, detection, architecture):
    watch, data = (
        WaitsInSteps(recorded_waits, last=2),
        detection.DetectionDataModule(coco_folder(count=8), batch_size=2),
    )
    trainer(watch, max_epochs=1, limit_val_batches=0).fit(tiny(detection, architecture), data)
    ours = str(Path(rgc_lightning.__file__).parent)
    assert watch.waits
    assert [line for line in watch.waits if line.startswith(ours) or "transforms" in line] == []
