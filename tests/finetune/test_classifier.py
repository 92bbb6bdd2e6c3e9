import lightning as L
import pytest
import timm
import torch
from safetensors.torch import save_file

from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.training.curve import ValidationCurve
from tests.photos import photos
from tests.toys import trainer


def train(*callbacks, backbone="test_resnet", settings=None, **options):
    model, curve = ImageClassifier(backbone, pretrained=False, **options), ValidationCurve()
    run = trainer(curve, RGCHeadInit(), *callbacks, **{"max_epochs": 2, **(settings or {})})
    run.fit(model, ImageDataModule(photos("data"), 32, batch_size=8))
    return model, curve.points


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "test_vit"},
        {"optimizer": "sgd"},
        {"mixup": 0.2, "cutmix": 1.0},
        {"ema": 0.5, "class_weights": "balanced"},
        {"gated_hidden": 4, "gated_factors": 6},
        {"settings": {"precision": "bf16-mixed"}},
        {"settings": {"precision": "bf16-mixed", "gradient_clip_val": 1.0}},
    ],
)
def test_options_learn_from_a_random_head_and_start_solved_with_rgc(options):
    curve, options = ValidationCurve(), {"backbone": "test_resnet", **options}
    settings, data = options.pop("settings", {}), ImageDataModule(photos("data"), 32, batch_size=8)
    model = ImageClassifier(pretrained=False, **options)
    trainer(curve, max_epochs=8, **settings).fit(model, data)
    assert curve.points[-1]["val/loss"] < 0.8 * curve.points[0]["val/loss"]
    assert train(settings=settings | {"max_epochs": 0}, **options)[1][0]["val/acc"] == 1


@pytest.mark.parametrize(
    ("settings", "steps"), [({"max_steps": 4}, [0, 3, 4]), ({"max_epochs": 3, "check_val_every_n_epoch": 2}, [0, 6, 9])]
)
def test_the_last_step_is_validated_wherever_it_falls(settings, steps):
    assert [point["step"] for point in train(settings=settings)[1]] == steps


def test_layer_decay_and_the_multiplier_reach_the_optimiser_and_the_schedule_rises_then_falls():
    seen = []

    def record(run, module, optimizer):
        rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
        blocks = module.network.blocks
        seen.append([rates[part.weight] for part in (blocks[0].mlp.fc1, blocks[1].mlp.fc1, module.network.head)])

    hook = L.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=record)
    train(hook, backbone="test_vit", lr=1e-3, layer_decay=0.5, head_lr_multiplier=10, warmup=0.3)
    assert all(first == pytest.approx(second / 2) for first, second, _ in seen)
    assert [head for *_, head in seen] == pytest.approx([0.005, 0.01, 0.009045, 0.006545, 0.003455, 0.000955], rel=1e-3)


@pytest.mark.parametrize(("option", "unchanged"), [("freeze_bn", "running"), ("freeze_backbone", "")])
def test_frozen_parts_do_not_move(option, unchanged):
    torch.manual_seed(1)
    before = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.manual_seed(1)
    after = train(**{option: True})[0].network.state_dict()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert "fc.weight" in moved
    assert not [name for name in moved if unchanged in name and not name.startswith("fc.")]


def test_without_batch_statistics_the_backbone_slows_down_and_the_head_does_not():
    def rates(**options):
        torch.manual_seed(0)
        model, _ = train(settings={"max_epochs": 0}, **options)
        return model.hparams.lr, model.hparams.lr * model.hparams.head_lr_multiplier

    (backbone, head), (frozen_backbone, frozen_head) = rates(), rates(freeze_bn=True)
    assert head == backbone
    assert frozen_backbone == pytest.approx(backbone / 4, rel=0.3)  # rates are rounded to one digit
    assert frozen_head == 4 * frozen_backbone


@pytest.mark.parametrize(("precision", "fused"), [("bf16-mixed", False), ("32-true", True)])
def test_attention_is_unfused_only_in_bf16(precision, fused):
    with torch.profiler.profile() as profile:
        train(backbone="test_vit", settings={"precision": precision, "max_epochs": 0})
    assert any("scaled_dot_product" in event.name for event in profile.events()) == fused


def test_the_default_rate_follows_the_size_of_local_weights():
    weights, rates = timm.create_model("test_resnet").state_dict(), []
    for factor in (1, 10):
        save_file({name: factor * value for name, value in weights.items()}, "weights.safetensors")
        model, _ = train(weights="weights.safetensors", settings={"max_epochs": 0})
        assert torch.equal(model.network.conv1[0].weight, factor * weights["conv1.0.weight"])
        rates.append(model.hparams.lr)
    assert rates[1] == pytest.approx(10 * rates[0])


def test_weights_come_from_an_earlier_checkpoint_and_wrong_ones_are_refused():
    earlier, _ = train()
    earlier.trainer.save_checkpoint("earlier.ckpt")
    later = ImageClassifier("test_resnet", num_classes=5, weights="earlier.ckpt")
    assert torch.equal(later.network.conv1[0].weight, earlier.network.conv1[0].weight)
    with pytest.raises(ValueError, match="does not hold test_vit's weights"):
        ImageClassifier("test_vit", num_classes=5, weights="earlier.ckpt")


def test_a_loaded_model_is_validated_on_its_own_split_and_predicts():
    trained = ImageDataModule(photos("data"), 32, split_seed=3)
    run = trainer(RGCHeadInit())
    run.fit(ImageClassifier("test_resnet", pretrained=False), trained)
    run.save_checkpoint("model.ckpt")
    model, data = ImageClassifier.load("model.ckpt"), ImageDataModule("data")
    trainer().validate(model, data, verbose=False)
    assert data.samples == trained.samples
    (chances,) = trainer().predict(model, data.val_dataloader())
    assert chances.argmax(1).tolist() == data.dataset("val").targets.tolist()


def test_a_checkpoint_carries_all_it_needs(monkeypatch):
    model, _ = train(backbone="test_vit")
    model.hparams.pretrained = True
    model.trainer.save_checkpoint("model.ckpt")
    stored = torch.load("model.ckpt", weights_only=True)["rgc_lightning"]
    assert (stored["format_version"], stored["class_names"]) == (2, ["blue", "green", "red"])
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *args, **kwargs: pytest.fail("downloaded"))
    images = torch.randn(2, 3, 32, 32)
    for loaded in (ImageClassifier.load("model.ckpt"), ImageClassifier.load_from_checkpoint("model.ckpt")):
        assert (loaded.class_names, loaded.preprocessing) == (model.class_names, model.preprocessing)
        torch.testing.assert_close(loaded.eval()(images), model.eval()(images))


def test_mobile_networks_stay_in_float32_on_a_cpu_with_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    chosen = [
        ImageClassifier(name).best_precision(torch.device("cpu")) for name in ("mobilenetv3_small_100", "resnet18")
    ]
    assert chosen == ["32-true", "bf16-mixed"]


def test_the_split_of_a_subclassed_data_module_is_remembered():
    class Mine(ImageDataModule):
        pass

    trained, run = Mine(photos("data"), 32, split_seed=3), trainer()
    run.fit(ImageClassifier("test_resnet", pretrained=False), trained)
    run.save_checkpoint("model.ckpt")
    trainer().validate(ImageClassifier.load("model.ckpt"), scored := ImageDataModule("data"))
    assert scored.samples == trained.samples != ImageDataModule("data").samples
