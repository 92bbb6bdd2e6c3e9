import pytest
import torch
from lightning import Trainer
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.nn.utils import get_total_norm
from torchvision.models import WeightsEnum
from torchvision.models.detection import FCOS_ResNet50_FPN_Weights, fcos_resnet50_fpn
from torchvision.ops import FrozenBatchNorm2d, box_convert
from torchvision.transforms.functional import normalize

from rgc_lightning.detection import DetectionDataModule, ObjectDetector
from rgc_lightning.detection.metrics import Result, average_precisions, mean_average_precision
from rgc_lightning.detection.networks.pyramid import TimmPyramid
from rgc_lightning.finetune import ImageClassifier
from tests.scenes import TINY, coco, coco_folder, save, scenes

CLASS_LAYERS = {"faster_rcnn": "cls_score", "fcos": "cls_logits", "retinanet": "cls_logits", "detr": "class_labels"}


def tiny(architecture, **settings):
    return ObjectDetector(architecture, **{"pretrained": False, "image_size": 64, **TINY[architecture], **settings})


def fit(model, data, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **settings})
    trainer.fit(model, data)
    return trainer


@pytest.mark.parametrize("architecture", TINY)
def test_a_fit_with_bare_images_and_an_unseen_class_reloads_and_starts_another(architecture):
    save("data/boxes.json", coco(scenes("data", 4), ids={"red": 5, "blue": 50, "unseen": 500}))
    model = tiny(architecture)
    fit(model, DetectionDataModule("data", image_size=64, batch_size=1)).save_checkpoint("first.ckpt")
    images, loaded = [torch.rand(3, 40, 64), torch.rand(3, 64, 50)], ObjectDetector.load("first.ckpt")
    found = loaded(images)
    torch.testing.assert_close(found, model.eval()(images))
    assert loaded.class_names == ["blue", "red", "unseen"]
    assert set(found[0]["labels"].tolist()) <= {0, 1, 2}
    assert found[0]["scores"].tolist() == sorted(found[0]["scores"].tolist(), reverse=True) != []
    assert (found[0]["boxes"] <= torch.tensor([64, 40, 64, 40])).all()

    before, after = model.state_dict(), tiny(architecture, num_classes=5, weights="first.ckpt").state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert [name for name in changed if CLASS_LAYERS[architecture] not in name and "bbox_pred." not in name] == []
    assert len(changed) == (4 if architecture == "faster_rcnn" else 2)


def test_faster_rcnn_gives_every_new_class_the_mean_foreground_regressor():
    old = tiny("faster_rcnn", num_classes=3).network
    torch.save(old.state_dict(), "old.pth")
    new, rows = tiny("faster_rcnn", num_classes=5, weights="old.pth").network, torch.randn(7, 1024)
    expected = old.roi_heads.box_predictor(rows)[1].view(7, 4, 4)[:, 1:].mean(1, keepdim=True)
    torch.testing.assert_close(new.roi_heads.box_predictor(rows)[1].view(7, 6, 4), expected.expand(7, 6, 4))
    with pytest.raises(ValueError, match="does not hold the weights of this fcos"):
        tiny("fcos", num_classes=2, weights="old.pth")


def test_torchvisions_coco_weights_load_although_they_come_from_frozen_norms(monkeypatch):
    published = fcos_resnet50_fpn(weights_backbone=None)
    for name, module in list(published.named_modules()):
        if isinstance(module, torch.nn.BatchNorm2d):
            published.set_submodule(name, FrozenBatchNorm2d(module.num_features))
    state = published.state_dict()
    monkeypatch.setattr(
        WeightsEnum, "get_state_dict", lambda self, **_: {FCOS_ResNet50_FPN_Weights.DEFAULT: state}[self]
    )
    ours = ObjectDetector("fcos", num_classes=2).network.state_dict()
    assert [name.split(".")[-2] for name in state if not torch.equal(state[name], ours[name])] == ["cls_logits"] * 2


def test_a_pretrained_detr_keeps_its_boxes_and_its_checkpoint_stands_alone(tmp_path):
    old = tiny("detr", num_classes=2).eval()
    old.network.save_pretrained("hub")
    model = ObjectDetector("detr", weights="hub")
    fit(model, DetectionDataModule(coco_folder(count=3), image_size=64), max_epochs=0).save_checkpoint("new.ckpt")
    (tmp_path / "hub").rename("gone")
    pixels = torch.rand(1, 3, 64, 64)
    before, after = old.network(pixels), ObjectDetector.load("new.ckpt").network(pixels)
    torch.testing.assert_close(after.pred_boxes, before.pred_boxes)
    assert not torch.allclose(after.logits, before.logits)
    with pytest.raises(ValueError, match="not the checkpoint of an ImageClassifier"):
        ImageClassifier.load("new.ckpt")
    with pytest.raises(ValueError, match="has architecture='detr'"):
        tiny("fcos", num_classes=2, weights="new.ckpt")


@pytest.mark.parametrize("architecture", TINY)
def test_mixed_precision_does_not_round_the_boxes(architecture):
    model = tiny(architecture, num_classes=2).eval()
    with torch.autocast("cpu", torch.bfloat16):
        boxes = model([torch.rand(3, 64, 64)])[0]["boxes"]
    assert boxes.dtype == torch.float32
    assert (boxes != boxes.bfloat16()).any()


@pytest.mark.parametrize(("backbone", "two_stage"), [("test_vit", True), ("test_convnext", False)])
def test_any_backbone_gives_the_strides_that_the_anchors_assume(backbone, two_stage):
    levels = TimmPyramid(backbone, False, 32, two_stage, 250)(torch.rand(1, 3, 128, 256)).values()
    finest = 4 if two_stage else 8
    assert [level.shape[1:] for level in levels] == [(32, 128 // finest >> n, 256 // finest >> n) for n in range(5)]


def test_rates_follow_the_multipliers_and_a_frozen_backbone_keeps_its_statistics():
    model = tiny("fcos", num_classes=2, lr=0.01, head_lr_multiplier=10, backbone_lr_multiplier=0)
    body = model.network.backbone.body
    before = {name: value.clone() for name, value in body.state_dict().items()}
    groups = fit(model, DetectionDataModule(coco_folder(count=4))).optimizers[0].param_groups
    torch.testing.assert_close(dict(body.state_dict()), before, rtol=0, atol=0)
    head = set(model.network.head.classification_head.cls_logits.parameters())
    assert {(each["initial_lr"], set(each["params"]) <= head) for each in groups} == {(0.01, False), (0.1, True)}


def test_map_counts_hits_misses_and_crowds_as_coco_does():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 90, 50]])
    truth = {"boxes": boxes, "labels": torch.tensor([0, 2, 0]), "iscrowd": torch.tensor([0, 0, 1])}
    guesses = torch.tensor([[50.0, 5, 60, 15], [0, 0, 10, 7.2], [0, 0, 5, 5]])  # in the crowd, IoU 0.72, no such class
    results = [
        Result({"boxes": guesses, "labels": torch.tensor([0, 0, 1]), "scores": torch.tensor([0.9, 0.8, 0.7])}, truth)
    ]
    assert average_precisions(results) == {0: pytest.approx((1, 0.5)), 2: (0, 0)}
    assert mean_average_precision(results) == pytest.approx({"map_50": 0.5, "map": 0.25})
    nothing = {name: value[:0] for name, value in results[0].found.items()}
    assert mean_average_precision([Result(nothing, truth)]) == {"map_50": 0, "map": 0}
    assert average_precisions([Result(nothing, truth)]) == {0: (0, 0), 2: (0, 0)}
    assert average_precisions([Result(nothing, {name: value[:0] for name, value in truth.items()})]) == {}


def test_a_crowded_image_gets_every_box_that_the_network_gives():
    arguments = {"score_thresh": 0.0, "nms_thresh": 1.0, "detections_per_img": 150}
    model = tiny("fcos", num_classes=3, network_args=arguments).eval()
    assert len(model([torch.rand(3, 64, 64)])[0]["boxes"]) == 150


def test_map_is_that_of_cocos_evaluator():
    """Ten boxes a class put every recall exactly on one of the thresholds."""
    corners, labels = torch.randint(200, (20, 2)).float(), torch.arange(20) % 2
    boxes, scores = torch.cat([corners, corners + 20], 1), torch.rand(20)
    guesses = boxes + torch.randint(-4, 5, (20, 4))
    found = {"boxes": guesses, "labels": labels, "scores": scores}
    ours = mean_average_precision([Result(found, {"boxes": boxes, "labels": labels})])

    def records(boxes):
        rows = zip(box_convert(boxes, "xyxy", "xywh").tolist(), labels.tolist(), scores.tolist(), strict=True)
        return [{"image_id": 0, "bbox": box, "category_id": label, "score": score} for box, label, score in rows]

    annotations = [each | {"id": at, "area": 400, "iscrowd": 0} for at, each in enumerate(records(boxes), 1)]
    save("truth.json", {"images": [{"id": 0}], "annotations": annotations, "categories": [{"id": 0}, {"id": 1}]})
    truth = COCO("truth.json")
    evaluator = COCOeval(truth, truth.loadRes(records(guesses)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert [ours["map"], ours["map_50"]] == pytest.approx(evaluator.stats[:2], abs=1e-6)


@pytest.mark.parametrize(("settings", "bound"), [({"precision": "bf16-mixed"}, 0.1), ({"gradient_clip_val": 0.5}, 0.5)])
def test_detr_clips_its_gradients(settings, bound):
    model, data = tiny("detr"), DetectionDataModule(coco_folder(count=5))
    state = fit(model, data, limit_val_batches=0, **settings).optimizers[0].state
    # After one step, AdamW's first moment is a tenth of the gradient that it was given.
    assert 10 * get_total_norm([each["exp_avg"] for each in state.values()]) == pytest.approx(bound, rel=1e-3)


def test_detr_is_given_normalised_images_padded_with_zeros():
    model, images, given = tiny("detr", num_classes=2).eval(), [torch.rand(3, 40, 64), torch.rand(3, 64, 50)], {}
    model.network.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True)
    model(images)
    expected = normalize(images[0], IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    torch.testing.assert_close(given["pixel_values"][0], torch.nn.functional.pad(expected, (0, 0, 0, 24)))
