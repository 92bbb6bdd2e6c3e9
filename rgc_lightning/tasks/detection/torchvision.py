"""torchvision's detectors. Each runs its own training forward as far as its own matching."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgc_lightning.errors import HeadInitError
from rgc_lightning.tasks.detection.adapter import DetectorAdapter
from rgc_lightning.tasks.detection.calls import Stopped, run_until


class RCNNAdapter(DetectorAdapter, detects="torchvision.GeneralizedRCNN"):
    """Faster, Mask and Keypoint R-CNN. The rows are the proposals that the detector samples for its loss."""

    background_class = 0
    # An untrained box head gives small features and so large weights, whose gradient swamps the box regressor's.
    longest_row = 4.0

    def head(self) -> nn.Module:
        predictor = self.detector.roi_heads.box_predictor
        if not hasattr(predictor, "cls_score"):
            raise HeadInitError(
                f"The box predictor, a {type(predictor).__name__}, has no `cls_score` layer. Use a FastRCNNPredictor, "
                "or define a DetectorAdapter for this detector."
            )
        return predictor.cls_score

    def box_layer(self) -> list[nn.Module]:
        return _box_layer(self.detector.roi_heads.box_predictor, "bbox_pred")

    def labels(self, *args: Any, **kwargs: Any) -> list[tuple[Tensor, Tensor]]:
        heads = self.detector.roi_heads
        self.detector.rpn.training = True  # it keeps more proposals in training
        features, proposals, sizes, targets = _run(self.detector, heads, "forward", *args, **kwargs)
        proposals, _, labels, offsets = heads.select_training_samples(proposals, targets)
        heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, sizes)))
        return list(zip(labels, offsets, strict=True))


class FCOSAdapter(DetectorAdapter, detects="torchvision.FCOS"):
    """The rows are the 3x3 patches under the classification layer, on every pyramid level."""

    rows_per_image = 256  # a row 2,304 wide costs about as much as a position's forward pass

    def __init__(self, detector: Any) -> None:
        super().__init__(detector)
        self.anchors = detector.head.classification_head.num_anchors

    def head(self) -> nn.Module:
        return self.detector.head.classification_head.cls_logits

    def box_layer(self) -> list[nn.Module]:
        return _box_layer(getattr(self.detector.head, "regression_head", None), "bbox_reg")

    def labels(self, *args: Any, **kwargs: Any) -> list[tuple[Tensor, Tensor]]:
        targets, _, anchors, matches = _run(self.detector, self.detector.head, "compute_loss", *args, **kwargs)
        # torchvision marks the background and the ignored as -1 and -2 too, so those index the end of the tables.
        unmatched = torch.arange(self.IGNORED, 0, device=matches[0].device)
        pairs = []
        for target, image_anchors, match in zip(targets, anchors, matches, strict=True):
            labels, boxes = torch.cat([target["labels"], unmatched]), F.pad(target["boxes"], (0, 0, 0, len(unmatched)))
            pairs.append((labels[match], self._encode(boxes[match].float(), image_anchors.float())))
        return pairs

    def _encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        return self.detector.box_coder.encode(anchors, boxes)


class RetinaNetAdapter(FCOSAdapter, detects="torchvision.RetinaNet"):
    """As FCOS, with several anchors on each patch, and without those that the matcher leaves undecided."""

    def _encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        return self.detector.box_coder.encode_single(boxes, anchors)


def _box_layer(owner: Any, name: str) -> list[nn.Module]:
    """Return `owner`'s layer `name`, unless `owner` is a user's own class, which may transform the layer's outputs."""
    return [getattr(owner, name)] if type(owner).__module__.startswith("torchvision.") else []


def _run(detector: Any, part: Any, method: str, images: Any, targets: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Run `detector` as in training until it calls `part`'s `method`, and return that call's arguments."""
    name = type(detector).__name__
    if not isinstance(targets, list | tuple) or not all(
        isinstance(target, Mapping) and {"boxes", "labels"} <= target.keys() for target in targets
    ):
        raise HeadInitError(
            f'{name} was not given a list of targets, each with "boxes" and "labels". Batches should be (images, '
            "targets); for others pass forward=, a function of the model and a batch that calls the detector."
        )
    if len(targets) != len(images):
        raise HeadInitError(f"{name} was given {len(images)} images but {len(targets)} targets.")
    for target in targets:
        boxes, labels = target["boxes"], target["labels"]
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.shape != (len(boxes),):
            raise HeadInitError(f'Expected a tensor of {len(boxes)} integer "labels", one a box, got {labels!r}.')
    detector.training = detector.transform.training = True
    call = run_until(part, method, lambda: detector(images, targets, *args, **kwargs), lambda *given: given)
    if not isinstance(call, Stopped):
        raise HeadInitError(f"{name} never called {type(part).__name__}.{method}. Define a DetectorAdapter for it.")
    return call.result
