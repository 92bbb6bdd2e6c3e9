"""Tiny random detectors, and pictures of coloured squares for them to find."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FCOS, FasterRCNN, KeypointRCNN, MaskRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import MultiScaleRoIAlign, box_convert

SIZE = 32
KINDS = ("faster_rcnn", "fcos", "retinanet", "detr")
# The default, but for a tiny R-CNN, whose untrained box head would have its solved rows shortened.
UNSHORTENED = dict.fromkeys(KINDS, "auto") | {"faster_rcnn": "predictive"}
HEADS = {
    "faster_rcnn": "roi_heads.box_predictor.cls_score",
    "fcos": "head.classification_head.cls_logits",
    "retinanet": "head.classification_head.cls_logits",
    "detr": "class_labels_classifier",
}
BOX_LAYERS = {
    "faster_rcnn": "roi_heads.box_predictor.bbox_pred",
    "fcos": "head.regression_head.bbox_reg",
    "retinanet": "head.regression_head.bbox_reg",
}


def solved_layers(kind):
    return (HEADS[kind], BOX_LAYERS[kind]) if kind in BOX_LAYERS else (HEADS[kind],)


class Pyramid(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.out_channels = channels
        self.fine = nn.Sequential(nn.Conv2d(3, channels, 8, 4, 2), nn.BatchNorm2d(channels), nn.ReLU())

    def forward(self, images):
        fine = self.fine(images)
        return {"0": fine, "1": nn.functional.avg_pool2d(fine, 2)}


def detector(kind, classes=3, **settings):
    """Return a detector in training mode. The pictures use the labels 1 and 2, so 0 is background or absent."""
    settings |= {"min_size": SIZE, "max_size": SIZE}
    anchors = AnchorGenerator(((12,), (20,)), ((0.5, 1.0, 2.0),) * 2)
    if kind == "detr":
        return _detr(classes)
    if kind == "fcos":
        points = AnchorGenerator(((4,), (8,)), ((1.0,),) * 2)
        return FCOS(Pyramid(32), classes, anchor_generator=points, head=FCOSHead(32, 1, classes, 1), **settings)
    if kind == "retinanet":
        return RetinaNet(Pyramid(8), classes, anchor_generator=anchors, **settings)
    return {"faster_rcnn": FasterRCNN, "mask_rcnn": MaskRCNN, "keypoint_rcnn": KeypointRCNN}[kind](
        Pyramid(8),
        rpn_anchor_generator=anchors,
        rpn_post_nms_top_n_train=40,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=TwoMLPHead(72, 32),
        box_predictor=FastRCNNPredictor(32, classes),
        **settings,
    )


def _detr(classes):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    layers = {f"{part}_{size}": value for part in ("encoder", "decoder") for size, value in _DETR_SIZES.items()}
    config = DetrConfig(backbone_config=backbone, d_model=16, num_queries=8, num_labels=classes, dropout=0.0, **layers)
    config.init_std = 0.3  # at the default, a random decoder gives all queries the same output
    return DetrForObjectDetection(config).train()


_DETR_SIZES = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}


def pictures(count=12, seed=0):
    """Return (image, target) pairs with a square in channel 1 or 2, labelled so. Every fourth has none."""
    generator, pairs = torch.Generator().manual_seed(seed), []
    for index in range(count):
        image = 0.2 * torch.rand(3, SIZE, SIZE, generator=generator)
        boxes, labels = torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64)
        if index % 4 != 1:
            left, top = torch.randint(0, 14, (2,), generator=generator).tolist()
            side, label = int(torch.randint(11, 18, (), generator=generator)), 1 + index // 2 % 2
            image[label, top : top + side, left : left + side] = 1
            boxes, labels = torch.tensor([[left, top, left + side, top + side]]).float(), torch.tensor([label])
        pairs.append((image, {"boxes": boxes, "labels": labels}))
    return pairs


def collate_lists(pairs):
    return tuple(zip(*pairs, strict=True))


def collate_detr(pairs):
    from transformers import BatchFeature

    images, targets = collate_lists(pairs)
    labels = [{"class_labels": t["labels"], "boxes": box_convert(t["boxes"], "xyxy", "cxcywh") / SIZE} for t in targets]
    mask = torch.ones(len(images), SIZE, SIZE, dtype=torch.int64)
    return BatchFeature({"pixel_values": torch.stack(images), "pixel_mask": mask, "labels": labels})


def batches(kind, pairs=None, **settings):
    collate = collate_detr if kind == "detr" else collate_lists
    return DataLoader(pictures() if pairs is None else pairs, 4, collate_fn=collate, **settings)


def losses(network, batch):
    return network(*batch) if isinstance(batch, tuple | list) else network(**batch).loss_dict


class Detecting(L.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.network = detector(kind)

    def training_step(self, batch, batch_idx):
        loss = sum(losses(self.network, batch).values())
        self.log("loss", loss, batch_size=4)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)
