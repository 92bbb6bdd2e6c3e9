import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rgc_lightning import MultiDepthClassifier

# Maps that are channels-first, tokens, channels-last, and a network that has no blocks to hook.
BACKBONES = {
    "resnet18": {"channels": (8, 16, 24, 32)},
    "test_vit": {"img_size": 64},
    "test_mambaout": {},
    "dla46_c": {},
}
every_backbone = pytest.mark.parametrize("name", BACKBONES)


def create(name, seed=0):
    torch.manual_seed(seed)
    return MultiDepthClassifier(timm.create_model(name, **BACKBONES[name]), 3).eval()


def stopped_early(name):
    """Return a model that reads only its first two blocks."""
    model = create(name)
    chosen = torch.arange(len(model.scale)) < sum(list(model.depths.values())[:4])
    model.set_scaling(torch.randn_like(model.center), model.scale * chosen)
    return model


def images(rows=2):
    return torch.randn(rows, 3, 64, 64, generator=torch.Generator().manual_seed(rows))


def layers_run(model):
    ran = set()
    for name, module in model.backbone.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: ran.add(name))
    model(images())
    return ran


@pytest.mark.parametrize(
    ("name", "block", "index"),
    [
        ("resnet18", "layer3.1", 3),
        ("test_vit", "blocks.4", 4),
        ("test_mambaout", "stages.2.blocks.1", 2),
        ("dla46_c", "stage3", 3),
    ],
)
def test_depths_are_the_statistics_of_timms_own_intermediates(name, block, index):
    model, plain = create(name), timm.create_model(name, num_classes=0, **BACKBONES[name]).eval()
    plain.load_state_dict(model.backbone.state_dict(), strict=False)
    depths = dict(
        zip(model.depths, model.forward_features(images()).split(list(model.depths.values()), 1), strict=True)
    )
    (activations,) = plain.forward_intermediates(images(), indices=[index], intermediates_only=True)
    torch.testing.assert_close(depths[f"{block}.mean"], activations.mean((2, 3)))
    torch.testing.assert_close(depths[f"{block}.std"], activations.std((2, 3), correction=0), atol=2e-4, rtol=0)
    torch.testing.assert_close(depths["last"], plain(images()))


def test_a_resnet_is_read_at_each_block_past_its_first_quarter():
    blocks = [name.removesuffix(".mean") for name in create("resnet18").depths if name.endswith(".mean")]
    assert blocks == [f"layer{stage}.{block}" for stage in (2, 3, 4) for block in (0, 1)]


@every_backbone
def test_stopping_early_skips_blocks_and_keeps_the_logits(name):
    model, whole = stopped_early(name), create(name)
    whole.center.copy_(model.center)
    whole.scale.copy_(model.scale)
    torch.testing.assert_close(model(images()), whole(images()))
    assert layers_run(model) < layers_run(whole)
    assert model.chosen_depths == list(model.depths)[:4]


@every_backbone
def test_copies_give_the_same_logits_and_stop_at_the_same_block(name):
    model, loaded = stopped_early(name), create(name, seed=1)
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies, expected = [loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))], model(images())
    nn.init.zeros_(next(model.parameters()))
    for each in copies:
        torch.testing.assert_close(each(images()), expected)
        assert layers_run(each) == layers_run(model)


@pytest.mark.parametrize("name", ["resnet18", "test_vit"])
def test_a_random_head_trains(name):
    model, labels = create(name).train(), torch.arange(6) % 3
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(images(6)), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[0] < 2
    assert losses[-1] < losses[0] / 2


def test_building_leaves_the_backbones_modes_and_statistics_alone():
    backbone = timm.create_model("test_resnet", num_classes=0)
    backbone.bn1.eval()
    before = copy.deepcopy(backbone.state_dict())
    MultiDepthClassifier(backbone.requires_grad_(False), 3)
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert [name for name, module in backbone.named_modules() if not module.training] == ["bn1"]


def test_it_builds_in_inference_mode_and_on_the_meta_device():
    with torch.inference_mode():
        inferred = create("resnet18").depths
    with torch.device("meta"):
        assert create("resnet18").depths == inferred
    assert create("resnet18").depths == inferred


@pytest.mark.parametrize("name", ["resnet18", "test_vit"])
def test_layer_decay_falls_with_depth_as_on_the_plain_network(name):
    def scales(model):
        groups = param_groups_layer_decay(model, layer_decay=0.5)
        return {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}

    backbone = timm.create_model(name, **BACKBONES[name])
    plain, model = scales(backbone), MultiDepthClassifier(backbone, 3)
    ours = scales(model)
    assert ours[model.head.weight] == 1
    assert {ours[parameter] / plain[parameter] for parameter in backbone.parameters()} in ({1}, {0.5})


@pytest.mark.parametrize("build", [create, stopped_early])
@pytest.mark.parametrize("name", ["resnet18", "test_vit"])
def test_gradient_checkpointing_gives_the_same_gradients(name, build):
    def gradient(checkpointing):
        model = build(name)
        model.backbone.set_grad_checkpointing(checkpointing)
        model(images()).square().sum().backward()
        return next(model.parameters()).grad

    torch.testing.assert_close(gradient(True), gradient(False))


@pytest.mark.parametrize("name", ["resnet18", "dla46_c"])
def test_ddp_trains_a_model_that_stops_early_only_after_it_was_wrapped(name):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped, early = DistributedDataParallel(create(name)), stopped_early(name)
        wrapped.module.set_scaling(early.center, early.scale)
        for _ in range(2):  # the second step is the one that fails after a parameter had no gradient
            wrapped.zero_grad()
            wrapped(images()).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    early(images()).sum().backward()
    torch.testing.assert_close(next(wrapped.parameters()).grad, next(early.parameters()).grad)


def test_it_compiles_to_one_graph_and_follows_a_new_choice_of_depths():
    model, early = create("test_vit"), stopped_early("test_vit")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(images()), model(images()))
    model.set_scaling(early.center, early.scale)
    torch.testing.assert_close(compiled(images()), early(images()))


def test_threads_can_share_a_model():
    model, batches = stopped_early("test_vit"), [images(rows) for rows in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(model, batches)), [model(batch) for batch in batches])


def test_float16_activations_are_pooled_without_overflow():
    model = create("test_vit")
    nn.init.normal_(model.backbone.pos_embed, std=1000)
    assert model.half()(images().half()).isfinite().all()


def test_other_models_are_refused():
    with pytest.raises(TypeError, match=r"timm\.create_model, without features_only, got a FeatureListNet"):
        MultiDepthClassifier(timm.create_model("test_resnet", features_only=True), 3)


def test_importing_it_does_not_import_timm():
    code = "import sys; from rgc_lightning import MultiDepthClassifier; sys.exit('timm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
