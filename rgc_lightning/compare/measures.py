"""What a study of each kind of model is judged by."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rgc_lightning.detection import ObjectDetector
from rgc_lightning.detection.evaluation import DETECTIONS
from rgc_lightning.detection.metrics import mean_average_precision
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.finetune.evaluation import WORST_MISTAKES
from rgc_lightning.finetune.multilabel import Multilabel, map_of
from rgc_lightning.finetune.regression import Regression, r2_of
from rgc_lightning.training.intervals import jackknife

# From an evaluation's outcomes to a score for each image, or for each block of images. Their spread shows how much
# the metric owes to the choice of validation images.
ImageScores = Callable[[Sequence[Any]], list[float]]


class Measure(NamedTuple):
    score: str  # the metric that ranks the arms
    noun: str  # what a sentence calls it
    curves: dict[str, str]  # the title of each metric that is plotted
    image_scores: ImageScores
    gallery: tuple[str, str]  # the key and the title of the images in W&B
    arms: tuple[str, ...] = ("rand", "rgc", "multi_depth")  # that a new study runs
    optional_arms: tuple[str, ...] = ("probe",)
    sign: int = 1  # -1 if lower is better
    is_share: bool = True  # from 0 to 1, and shown in per cent

    def format(self, value: float) -> str:
        return f"{100 * value:.1f}" if self.is_share else f"{value:.3g}"


ACCURACY = Measure(
    ImageClassifier.score,
    "accuracy",
    {ImageClassifier.score: "Validation accuracy", "val/loss": "Validation loss"},
    lambda outcomes: [int(each.label == each.predicted) for each in outcomes],
    (WORST_MISTAKES, "Worst mistakes"),
    optional_arms=("paper", "probe"),
)
MAP = Measure(
    ObjectDetector.score,
    "mAP@0.5",
    {ObjectDetector.score: "Validation mAP@0.5", "val/map": "Validation mAP@0.5:0.95"},
    partial(jackknife, lambda outcomes: mean_average_precision([each.result for each in outcomes])["map_50"]),
    (DETECTIONS, "Detections"),
    arms=("rand", "rgc"),
    optional_arms=(),
)
LABELS_MAP = Measure(
    Multilabel.score,
    "mAP",
    {Multilabel.score: "Validation mAP", "val/f1": "Validation F1", "val/loss": "Validation loss"},
    partial(jackknife, map_of),
    ACCURACY.gallery,
)
R2 = Measure(
    Regression.score,
    "R²",
    {Regression.score: "Validation R²", "val/mae": "Validation mean absolute error"},
    partial(jackknife, r2_of),
    ACCURACY.gallery,
    is_share=False,
)
MEASURES = {measure.score: measure for measure in (ACCURACY, MAP, LABELS_MAP, R2)}
