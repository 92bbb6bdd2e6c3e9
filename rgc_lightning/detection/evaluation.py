"""What a detector found, image by image."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, override

from PIL import Image

from rgc_lightning.detection.drawing import Detection, as_detections, draw
from rgc_lightning.detection.metrics import Result, average_precisions
from rgc_lightning.images.listing import Sample
from rgc_lightning.output.pages import as_base64, write_page
from rgc_lightning.output.spreadsheet import write_csv
from rgc_lightning.training.evaluation import Evaluation

DETECTIONS = "report/detections"
CONFIDENT = 0.5
_DRAWN, _DRAWN_SIZE = 24, 640


class DetectorOutcome(NamedTuple):
    path: str
    result: Result


class DetectorEvaluation(Evaluation[DetectorOutcome]):
    """Reads the results that an `ObjectDetector`'s steps return."""

    @override
    def _keep(self, outputs: dict[str, list[Result]], batch: Any) -> list[Result]:
        return outputs["results"]

    @override
    def _outcome(self, sample: Sample, row: Result) -> DetectorOutcome:
        return DetectorOutcome(sample.path, row)

    def drawings(self) -> list[tuple[str, Image.Image]]:
        """Return images from all over the split with their paths, each with at least as many detections as objects."""
        count, drawn = min(_DRAWN, len(self.outcomes)), []
        for path, result in (self.outcomes[index * len(self.outcomes) // count] for index in range(count)):
            truth = (result.truth["boxes"] * result.truth["scale"]).tolist()
            ranked = enumerate(self._detections(result))
            shown = [each for rank, each in ranked if rank < len(truth) or each.probability >= CONFIDENT]
            drawn.append((path, draw(self.folder / path, self.decoding, shown, self.class_names, _DRAWN_SIZE, truth)))
        return drawn

    @override
    def write_report(self, folder: Path) -> None:
        """Write predictions.csv, per_class.csv and detections.html."""
        blank: Any = [None] * len(Detection._fields)
        rows: list[Any] = [
            (path, *cells, None) for path, result in self.outcomes for cells in self._detections(result) or [blank]
        ]
        rows += [(path, *blank, reason) for path, reason in self.unreadable.items()]
        write_csv(folder / "predictions.csv", ["path", *Detection._fields, "error"], rows)

        results = [outcome.result for outcome in self.outcomes]
        boxes = Counter(label for _, truth in results for label in truth["labels"][truth["iscrowd"] == 0].tolist())
        scores = [(self.class_names[label], boxes[label], *pair) for label, pair in average_precisions(results).items()]
        write_csv(folder / "per_class.csv", ["label", "boxes", "ap_50", "ap"], sorted(scores, key=lambda row: row[2]))
        write_page(
            folder / "detections.html",
            "detection/detections.html.jinja",
            title="Detections",
            total=len(self.outcomes),
            confident=CONFIDENT,
            drawings=[(path, as_base64(image)) for path, image in self.drawings()],
        )

    @override
    def media(self) -> dict[str, Any]:
        import wandb

        return {DETECTIONS: [wandb.Image(image, caption=path) for path, image in self.drawings()]}

    def _detections(self, result: Result) -> list[Detection]:
        return as_detections(result.found, result.truth["scale"].tolist(), self.class_names)
