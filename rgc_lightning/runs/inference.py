"""`predict` and `export`, which use a run's checkpoint and make no run folder."""

from pathlib import Path
from typing import Any

from rgc_lightning.console import say
from rgc_lightning.detection import ObjectDetector
from rgc_lightning.detection import predict as detecting
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.finetune import export as exporting
from rgc_lightning.finetune import predict as classifying
from rgc_lightning.runs.folder import BEST, find_checkpoint
from rgc_lightning.runs.run import devices_of
from rgc_lightning.training.checkpoints import kind_of, read_checkpoint


def load_model(ckpt_path: str, root: str | None, model_class: Any = None) -> Any:
    path = find_checkpoint(ckpt_path, root, BEST)
    say(f"Checkpoint: {path}")
    checkpoint = read_checkpoint(path)
    built_in = ObjectDetector if kind_of(checkpoint) == ObjectDetector.kind else ImageClassifier
    return (model_class or built_in).from_checkpoint(checkpoint, path)


def predict(model: Any, accelerator: str = "auto", devices: Any = 1, **options: Any) -> None:
    """Write `model`'s predictions to a CSV. `options` are those of its `predict_to_csv`."""
    device, *others = devices_of(accelerator, devices)
    if others:
        raise ValueError('`predict` runs on one device. Choose it by its index, as in --trainer.devices "[1]".')
    is_detector = isinstance(model, ObjectDetector)
    suited = ("threshold", "draw") if is_detector else model.objective.predict_options
    if unsuited := sorted(options.keys() & {"top_k", "threshold", "draw"} - {*suited}):
        raise ValueError(f"--{unsuited[0]} does not apply to the checkpoint's {type(model).__name__}.")
    if is_detector:
        detecting.predict_to_csv(model.to(device), drawings=options.pop("draw", None), **options)
    else:
        classifying.predict_to_csv(model.to(device), **options)


def export(model: Any, output: Path, **options: Any) -> None:
    if not isinstance(model, ImageClassifier):
        raise ValueError("`export` writes classifiers only. For a detector, use `predict` or `ObjectDetector.load`.")
    exporting.export(model, output, **options)
