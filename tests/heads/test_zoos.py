"""Real architectures. benchmarks/timm_sweep.py runs the same check on a model from every timm module."""

import peft
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from torch import nn

from rgc_lightning import RGCHeadInit, init_head
from rgc_lightning.heads import HeadInitError
from tests.toys import Toy, loader, trainer
from tests.zoo import assert_model_follows_its_head, pictures

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = {**TINY, "image_size": 32, "patch_size": 16, "num_labels": 3}


@pytest.mark.parametrize(
    ("name", "arguments", "heads"),
    [
        ("test_resnet", {"drop_rate": 0.5}, 1),
        ("test_efficientnet", {}, 1),
        ("test_convnext", {}, 1),
        ("test_vit", {"img_size": 64}, 1),
        ("dla46_c", {}, 1),
        ("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 1}, 2),
        ("repvit_m0_9", {}, 2),
        ("crossvit_tiny_240", {"img_size": 240}, 2),
    ],
)
def test_timm_families(name, arguments, heads):
    model = timm.create_model(name, num_classes=3, **arguments)
    assert len(assert_model_follows_its_head(model, arguments.get("img_size", 64)).heads) == heads


def test_the_users_own_head_on_or_in_a_timm_backbone():
    backbone = timm.create_model("test_resnet", num_classes=0)
    assert assert_model_follows_its_head(nn.Sequential(backbone, nn.Linear(96, 3)), 32).heads == ("1",)
    backbone.fc = nn.Sequential(nn.Linear(96, 20), nn.ReLU(), nn.Dropout(), nn.Linear(20, 3))
    assert assert_model_follows_its_head(backbone, 32).heads == ("fc.3",)


@pytest.mark.parametrize(
    "model",
    [
        lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3),
        lambda: torchvision.models.VisionTransformer(32, 16, 1, 2, 16, 16, num_classes=3),
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VIT)),
        lambda: transformers.DeiTForImageClassificationWithTeacher(transformers.DeiTConfig(**VIT)),
    ],
)
def test_torchvision_and_hugging_face(model):
    assert assert_model_follows_its_head(model(), 32).status == "solved"


def test_of_pefts_two_heads_the_one_that_runs_is_solved():
    base = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT))
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"])
    (head,) = assert_model_follows_its_head(peft.get_peft_model(base, config), 32).heads
    assert head.endswith("modules_to_save.default")


@pytest.mark.parametrize(
    "model",
    [
        lambda: torchvision.models.squeezenet1_1(num_classes=3),
        lambda: timm.create_model("volo_d1_224", num_classes=3, img_size=64),
    ],
)
def test_heads_whose_positions_are_not_pooled_linearly_are_refused(model):
    with pytest.raises(HeadInitError, match="every token or position"):
        init_head(model(), [pictures(64)])


def test_a_step_that_expects_auxiliary_outputs_gets_those_that_it_uses_solved_and_a_note():
    class Inception(Toy):
        def __init__(self):
            super().__init__()
            del self.body, self.head
            self.model = torchvision.models.googlenet(num_classes=3, init_weights=False)

        def training_step(self, batch, batch_idx):
            output = self.model(batch[0])
            return sum(nn.functional.cross_entropy(logits, batch[1]) for logits in (output.logits, output.aux_logits1))

    callback = RGCHeadInit()
    trainer(callback).fit(Inception(), loader(*pictures(32)))
    assert callback.report.heads == ("model.fc", "model.aux1.fc2")
    assert "keep their weights: `model.aux2.fc2`" in str(callback.report)


def test_the_reference_head_is_reloaded_through_timm(tmp_path):
    original = timm.create_model("test_resnet")
    save_file(original.state_dict(), tmp_path / "weights.safetensors")
    source = {"file": str(tmp_path / "weights.safetensors")}
    model = timm.create_model("test_resnet", pretrained=True, num_classes=3, pretrained_cfg_overlay=source)
    init_head(model, [pictures(32)], calibration="pretrained")
    torch.testing.assert_close(model.fc.weight.mean(0), original.fc.weight.mean(0))
    torch.testing.assert_close(*(each.fc.weight.var(0, correction=0).sum() for each in (model, original)))


def test_lora_adapters_on_the_head_are_left_alone():
    model = peft.get_peft_model(timm.create_model("test_vit", num_classes=3), peft.LoraConfig(target_modules=["head"]))
    assert assert_model_follows_its_head(model, 160).heads == ("base_model.model.head.base_layer",)
