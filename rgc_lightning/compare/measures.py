"""What a study of each kind of model is judged by."""

from typing import NamedTuple

from rgc_lightning.detection import ObjectDetector
from rgc_lightning.detection.evaluation import DETECTIONS
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.finetune.evaluation import WORST_MISTAKES


class Measure(NamedTuple):
    score: str  # the metric that ranks the arms
    noun: str  # what a sentence calls it
    curves: dict[str, str]  # the title of each metric that is plotted
    arms: tuple[str, ...]  # that apply to this kind of model
    gallery: tuple[str, str]  # the key and the title of the images in W&B


ACCURACY = Measure(
    ImageClassifier.score,
    "accuracy",
    {ImageClassifier.score: "Validation accuracy", "val/loss": "Validation loss"},
    ("rand", "rgc", "paper", "probe"),
    (WORST_MISTAKES, "Worst mistakes"),
)
MAP = Measure(
    ObjectDetector.score,
    "mAP@0.5",
    {ObjectDetector.score: "Validation mAP@0.5", "val/map": "Validation mAP@0.5:0.95"},
    ("rand", "rgc"),
    (DETECTIONS, "Detections"),
)
MEASURES = {measure.score: measure for measure in (ACCURACY, MAP)}
