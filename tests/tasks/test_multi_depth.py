import copy

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging
from sklearn.gaussian_process.kernels import DotProduct
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from rgc_lightning import RGCHeadInit, init_head
from rgc_lightning.gaussian import Rows
from rgc_lightning.gaussian.depths import _held_out_error, choose_scales
from rgc_lightning.gaussian.summary import group_blocks
from rgc_lightning.heads import HeadInitError
from rgc_lightning.tasks import multi_depth as task
from tests.textures import backbone, multi_depth, textures
from tests.toys import EXACT, accuracy, closed_form, loader, snapshot, trainer

X, Y = textures()
UNSEEN = textures(200, seed=1)


class Module(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def solved(model=None, data=(X, Y), **options):
    model = model or multi_depth()
    return model, init_head(model, loader(*data, batch_size=48), verbose=False, **options)


@torch.no_grad()
def head_input(model, images):
    return model.forward_head(model.forward_features(images), pre_logits=True).double().numpy()


def runs_last_stage(model):
    calls = []
    with model.backbone.layer4.register_forward_pre_hook(lambda *_: calls.append(True)):
        model(X[:2])
    return bool(calls)


def test_it_beats_the_last_layer_on_unseen_images():
    (model, report), (plain, _) = solved(), solved(backbone(4))
    assert accuracy(model, *UNSEEN) > max(0.9, accuracy(plain, *UNSEEN) + 0.1)
    assert report.held_out_accuracy == pytest.approx(accuracy(model, *UNSEEN), abs=0.08)
    assert f"{len(model.chosen_depths)} of {len(model.depths)} depths" in str(report)


@pytest.mark.parametrize("rows", [48, 1200], ids=["fewer rows than features", "more"])
def test_the_head_is_the_papers_on_centred_and_scaled_features(rows):
    images, labels = textures(rows)
    model, _ = solved(data=(images, labels), **EXACT)
    features = head_input(model, images)
    assert abs(features.mean(0)).max() < 1e-3
    assert features.var(0).sum() == pytest.approx(256, rel=0.1)
    weight, bias = closed_form(features, labels)
    expected = head_input(model, UNSEEN[0]) @ weight.T + bias
    np.testing.assert_allclose(model(UNSEEN[0]).detach(), expected, atol=0.01 * expected.std())


def test_past_the_bound_on_the_width_every_row_still_counts(monkeypatch):
    monkeypatch.setattr(task, "_WIDEST", 24)
    images, labels = textures(400)
    (model, report), (few, _) = solved(data=(images, labels)), solved(data=(images[:24], labels[:24]))
    assert report.rows == 400
    assert accuracy(model, *UNSEEN) > accuracy(few, *UNSEEN)


def test_regression_is_scikit_learns_ridge():
    targets = torch.stack([1000 + 50.0 * Y, X.std((1, 2, 3))], 1)
    model, report = solved(multi_depth(2), (X, targets), ridge=0.1)
    oracle = Ridge(0.1 * len(X)).fit(head_input(model, X), targets)
    errors = model(UNSEEN[0]).detach().numpy() - oracle.predict(head_input(model, UNSEEN[0]))
    assert report.task == "regression"
    assert (abs(errors).max(0) < 0.02 * targets.std(0).numpy()).all()


def test_multi_label_targets_are_solved():
    def bits(labels):
        return torch.stack([labels % 2, labels // 2, labels > 0], 1).float()

    model, report = solved(multi_depth(3), (X, bits(Y)))
    assert report.task == "multi-label classification"
    assert ((model(UNSEEN[0]) > 0) == bits(UNSEEN[1])).float().mean() > 0.9


def depth_shares(parts, labels, groups=None):
    rows = Rows(
        torch.cat(parts, 1), labels, torch.ones(len(labels)), torch.arange(len(labels)) if groups is None else groups
    )
    widths = [part.shape[1] for part in parts]
    return [float(part.sum()) for part in (rows.features.var(0) * choose_scales(rows, widths) ** 2).split(widths)]


@pytest.mark.parametrize("informative", [0, 1, 2])
def test_the_weight_goes_to_the_informative_depth_whatever_its_size(informative):
    labels, parts = torch.arange(200) % 5, [size * torch.randn(200, 100) + 7 for size in (0.01, 1, 100)]
    parts[informative] += parts[informative].std() * 0.4 * torch.randn(5, 100)[labels]
    assert depth_shares(parts, labels)[informative] > 0.6


def test_a_depth_that_only_recognises_copies_loses_its_weight_once_they_are_grouped():
    groups = torch.arange(300) // 5
    labels = groups % 3
    signal = torch.randn(300, 20) + 0.5 * torch.randn(3, 20)[labels]
    parts = [signal, torch.randn(60, 200)[groups]]
    assert depth_shares(parts, labels)[0] < 0.1 < 0.5 < depth_shares(parts, labels, groups)[0]


def test_the_held_out_error_is_that_of_refitting_without_each_group():
    features, targets, groups = torch.randn(20, 30).double(), torch.randn(20, 2).double(), torch.randint(8, (20,))
    inverse = torch.linalg.inv(features @ features.T + 1 + 0.5 * torch.eye(20))
    oracle = KernelRidge(0.5, kernel=DotProduct(1))
    refitted = cross_val_predict(oracle, features.numpy(), targets.numpy(), groups=groups, cv=LeaveOneGroupOut())
    error = _held_out_error(inverse, inverse @ targets, group_blocks(groups))
    assert float(error) == pytest.approx(((refitted - targets.numpy()) ** 2).sum())


def test_blocks_that_add_nothing_stop_running_and_can_be_chosen_again():
    model, _ = solved(multi_depth(dead_top=True))
    assert not runs_last_stage(model)
    assert accuracy(model, *UNSEEN) > 0.9
    model.backbone.load_state_dict(backbone().state_dict())
    with torch.no_grad():
        targets = model.backbone(X)[:, :4].contiguous()
    solved(model, (X, targets), overwrite=True, loss=F.mse_loss)
    assert runs_last_stage(model)


def test_a_solved_head_is_kept_with_its_depths():
    model, _ = solved(multi_depth(dead_top=True))
    before = snapshot(model)
    assert solved(model, UNSEEN)[1].status == "kept"
    assert snapshot(model) == before
    assert not runs_last_stage(model)


def test_added_classes_are_solved_and_the_old_ones_keep_their_logits():
    old, _ = solved(multi_depth(3), (X[Y < 3], Y[Y < 3]))
    grown = copy.deepcopy(old)
    grown.head = torch.nn.Linear(old.head.in_features, 4)
    with torch.no_grad():
        grown.head.weight[:3], grown.head.bias[:3] = old.head.weight, old.head.bias
    solved(grown)
    torch.testing.assert_close(grown(X)[:, :3], old(X), atol=1e-3, rtol=0)
    assert accuracy(grown, *UNSEEN) > 0.85


@pytest.mark.parametrize(
    ("images", "options", "cause"),
    [(X.where(Y[:, None, None, None] < 3, torch.nan), {}, "NaN"), (X, {"calibration": "pretrained"}, "no counterpart")],
)
def test_after_an_error_the_model_is_as_it_was(images, options, cause):
    model, _ = solved(multi_depth(dead_top=True))
    before = snapshot(model)
    with pytest.raises((HeadInitError, ValueError), match=cause):
        solved(model, (images, Y), overwrite=True, **options)
    assert snapshot(model) == before
    assert not runs_last_stage(model)


@pytest.mark.parametrize("data", [(X[:4], Y[:4]), (0 * X, Y)], ids=["one image of each class", "equal images"])
def test_degenerate_data_gives_finite_logits(data):
    assert solved(data=data)[0](X).isfinite().all()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_the_callback_solves_it_and_its_average_and_training_goes_on(precision):
    module, average = Module(multi_depth(dead_top=True).train()), EMAWeightAveraging(update_starting_at_step=99)
    trainer(RGCHeadInit(), average, precision=precision, max_epochs=1).fit(module, loader(X, Y, shuffle=True))
    for model in (module.model, average._average_model.module.model):
        assert accuracy(model.float(), *UNSEEN) > 0.85
        assert not runs_last_stage(model)


def test_for_numbers_in_any_unit_the_weight_goes_to_the_informative_depth():
    signal = torch.randn(200, 2)
    parts = [torch.randn(200, 100), torch.randn(200, 100) + signal @ torch.randn(2, 100), torch.randn(200, 100)]
    targets, weights = 1e4 + signal * torch.tensor([1, 100]), (torch.rand(200, 2) > 0.1).float()
    rows = Rows(torch.cat(parts, 1), targets.where(weights > 0, 0), weights, torch.arange(200))
    assert (rows.features.var(0) * choose_scales(rows, [100] * 3) ** 2)[100:200].sum() > 0.6
