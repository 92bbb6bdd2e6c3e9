"""Hugging Face's DETR."""

from typing import Any

import torch
from torch import Tensor, nn

from rgc_lightning.errors import HeadInitError
from rgc_lightning.tasks.detection.adapter import DetectorAdapter


class DetrAdapter(DetectorAdapter, detects="transformers.DetrForObjectDetection"):
    """The rows are the last decoder layer's queries, matched to the boxes as the loss matches them."""

    def __init__(self, detector: Any) -> None:
        super().__init__(detector)
        self.background_class = detector.config.num_labels
        self.background_weight = detector.config.eos_coefficient

    def head(self) -> nn.Module:
        return self.detector.class_labels_classifier

    def labels(self, *args: Any, labels: Any = None, **kwargs: Any) -> Tensor:
        from transformers.loss.loss_for_object_detection import HungarianMatcher

        config = self.detector.config
        self._check(labels)
        outputs = self.detector(*args, **kwargs | {"return_dict": True})
        if len(labels) != len(outputs.logits):
            raise HeadInitError(f"DETR was given {len(outputs.logits)} images but {len(labels)} targets.")
        matcher = HungarianMatcher(config.class_cost, config.bbox_cost, config.giou_cost)
        predictions = {"logits": outputs.logits.float(), "pred_boxes": outputs.pred_boxes.float()}
        targets = [{"class_labels": target["class_labels"], "boxes": target["boxes"].float()} for target in labels]
        classes = torch.full(outputs.logits.shape[:2], self.BACKGROUND, device=outputs.logits.device)
        for of_image, target, (queries, boxes) in zip(classes, targets, matcher(predictions, targets), strict=True):
            of_image[queries] = target["class_labels"][boxes].long()
        return classes

    def _check(self, labels: Any) -> None:
        if not isinstance(labels, list | tuple) or not all("boxes" in one and "class_labels" in one for one in labels):
            raise HeadInitError(
                'DETR was not given labels=, a list of targets with "boxes" and "class_labels". If the loss is '
                "computed elsewhere, pass forward=, a function of the model and a batch that calls DETR with them."
            )
        # The matcher indexes by class, which on a GPU is fatal out of range. It waits for the device in any case.
        count = self.detector.config.num_labels
        for label in torch.cat([target["class_labels"] for target in labels]).tolist():
            if not 0 <= label < count:
                raise HeadInitError(f"The label {label} is out of range: DETR has {count} classes, 0 to {count - 1}.")
