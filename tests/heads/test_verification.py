"""The head is solved on what training will see, and is checked against training's own loss."""

import copy
import itertools
import math
import types

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from rgc_lightning import HeadInitError, RGCHeadInit, init_head
from rgc_lightning.tasks.classification import Classification
from tests.toys import (
    EXACT,
    Stepping,
    Toy,
    accuracy,
    assert_exact_head,
    blobs,
    loader,
    network,
    snapshot,
    start,
    trainer,
)

X, Y = blobs(400)


def classify(module, inputs, labels):
    return F.cross_entropy(module.fc(inputs), labels)


class InTransferHook(Stepping):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] - 3, batch[1]] if self.training and self.trainer.training else batch


class Shift(nn.Module):
    def forward(self, inputs):
        return inputs - 3 if self.training else inputs


@pytest.mark.parametrize(
    "module",
    [
        lambda: InTransferHook(classify, fc=nn.Linear(8, 4)),
        lambda: Stepping(lambda m, x, y: classify(m, x - 3 * m.training, y), fc=nn.Linear(8, 4)),
        lambda: Stepping(lambda m, x, y: classify(m, m.shift(x), y), shift=Shift(), fc=nn.Linear(8, 4)),
        lambda: Stepping(lambda m, x, y: classify(m, F.dropout(x - 3, 0.1, m.training), y), fc=nn.Linear(8, 4)),
    ],
)
def test_preprocessing_that_depends_on_training_mode_is_followed_but_dropout_is_not(module):
    start(module := module(), X + 3, Y, **EXACT)
    assert_exact_head(nn.Identity(), module.fc, X, Y)


def test_preprocessing_in_another_callback_is_followed():
    class Shifting(L.Callback):
        batches = 0

        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            self.batches += 1
            batch[0] = batch[0] - 3

    module, shifting = Stepping(classify, fc=nn.Linear(8, 4)), Shifting()
    trainer(shifting, RGCHeadInit(**EXACT), max_epochs=1).fit(module, loader(X + 3, Y, batch_size=100))
    assert_exact_head(nn.Identity(), module.fc, X, Y)
    assert shifting.batches == 4


def test_a_head_that_dropout_would_ruin_is_solved_with_dropout_on():
    # Half of the features tell the classes apart only on top of a large offset, which dropout turns into noise.
    inputs = torch.cat([0.02 * X + 5, blobs(400, distance=0.8, seed=1)[0]], 1)
    module = Stepping(lambda m, x, y: classify(m, m.drop(x), y), drop=nn.Dropout(0.2), fc=nn.Linear(16, 4))
    report = start(module, inputs, Y, ridge=1e-5)
    assert "dropout on" in str(report)
    in_training = module.fc(F.dropout(inputs, 0.2))
    assert F.cross_entropy(in_training, Y) < 1.2
    assert report.held_out_accuracy == pytest.approx(float((in_training.argmax(1) == Y).float().mean()), abs=0.08)


def test_ordinary_dropout_and_mixup_raise_no_alarm():
    def mixup(module, inputs, labels):
        share, other = float(torch.rand(())), torch.randperm(len(labels))
        logits = module.fc(module.drop(share * inputs + (1 - share) * inputs[other]))
        return share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, labels[other])

    for seed, distance, size in itertools.product(range(3), (0, 0.3, 2), (2, 40)):
        module = Stepping(mixup, drop=nn.Dropout(0.3), fc=nn.Linear(8, 4))
        report = start(module, *blobs(80, distance=distance, seed=seed), batch_size=size)
        assert (report.status, [note for note in report.notes if "mixup" not in note]) == ("solved", [])


def test_a_head_that_is_too_sharp_for_its_loss_is_scaled_down():
    shares = (X @ torch.randn(8, 4) / 40).softmax(1)
    module = Stepping(lambda m, x, y: F.mse_loss(m.fc(x).softmax(1), y), fc=nn.Linear(8, 4))
    assert "scaled by" in str(start(module, X, shares))
    assert module.step(module, X, shares) < F.mse_loss(shares.mean(0).expand_as(shares), shares)


def test_a_head_that_would_raise_the_loss_at_any_scale_is_refused():
    def step(module, inputs, labels):  # most rows ask for their class, but the rest weigh far more against it
        losses = F.cross_entropy(module.fc(inputs), labels, reduction="none")
        return 5 + losses.mean() - 3 * losses[::5].mean()

    module = Stepping(step, fc=nn.Linear(8, 4))
    before = snapshot(module)
    with pytest.raises(HeadInitError, match="above that of constant outputs"):
        start(module, *blobs(400, distance=5))
    assert snapshot(module) == before


def test_a_step_that_changes_after_the_pass_is_refused_and_nothing_is_written():
    def step(module, inputs, labels):
        return classify(module, inputs if module.fc.weight.norm() == norm else inputs.flip(1), labels)

    module = Stepping(step, fc=nn.Linear(8, 4))
    norm, before = module.fc.weight.norm(), snapshot(module)
    with pytest.raises(HeadInitError, match=r"the training loss is .*, not the predicted"):
        start(module, X, Y)
    assert snapshot(module) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dataloader": loader(X.flip(1), Y)}, "dataloader="),
        ({"forward": lambda module, batch: module.fc(batch[0].flip(1))}, "forward="),
        ({"norm_stats": "running"}, "norm_stats"),
    ],
)
def test_a_mismatch_that_the_user_chose_is_a_warning(options, cause):
    norm = nn.BatchNorm1d(8) if cause == "norm_stats" else nn.Identity()
    module = Stepping(lambda m, x, y: classify(m, m.norm(x), y), norm=norm, fc=nn.Linear(8, 4))
    with pytest.warns(UserWarning, match=cause):
        report = start(module, X + 30 * (cause == "norm_stats"), Y, **options)
    assert report.status == "solved"
    assert cause in str(report)


def test_an_unsupported_model_can_be_skipped_with_one_line(capsys):
    module = Stepping(lambda m, x, y: F.cross_entropy(m.fc(x).relu(), y), fc=nn.Linear(8, 4))
    before = snapshot(module)
    with pytest.raises(HeadInitError, match="relu"):
        start(module, X, Y)
    report = start(module, X, Y, on_unsupported="skip", head="fc", disable_head_lr_multiplier=True)
    assert (report.status, module.global_step, snapshot(module)) == ("skipped", 1, before)
    (line,) = capsys.readouterr().out.splitlines()
    assert "relu" in line


@pytest.mark.parametrize(
    ("model", "batches"),
    [(nn.Identity, [(X, Y)]), (network, []), (lambda: nn.Linear(20_000, 4), [(torch.zeros(4, 20_000), Y[:4])])],
)
def test_every_kind_of_refusal_can_be_skipped(model, batches):
    assert init_head(model(), batches, on_unsupported="skip").status == "skipped"


def test_several_loaders_and_a_sharding_strategy_can_be_skipped():
    callback = RGCHeadInit(on_unsupported="skip")
    trainer(callback).fit(Toy(), [loader(), loader()])
    assert "dataloader=" in str(callback.report)
    callback.setup(run := trainer(strategy=ModelParallelStrategy(), devices=1), Toy(), "fit")
    callback.on_fit_start(run, Toy())
    assert "shards" in str(callback.report)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_plain_copy_that_serves_as_an_average_gets_the_head_and_its_statistics(hidden):
    module = Stepping(lambda m, x, y: F.cross_entropy(m.net(x), y), net=network(norm=True), other=network(norm=True))
    average, before = copy.deepcopy(module.net).requires_grad_(False).eval(), snapshot(module.other)
    module.average = [average] if hidden else average
    start(module, 5 * X + 20, Y)
    assert accuracy(average, 5 * X + 20, Y) > 0.95
    assert snapshot(module.other) == before


@pytest.mark.parametrize("how", ["no_grad", "detach", "optimizer"])
def test_a_head_is_calibrated_rather_than_soft_if_nothing_before_it_trains(how):
    def step(module, inputs, labels):
        with torch.set_grad_enabled(how != "no_grad"):
            features = module.body(inputs)
        return classify(module, features.detach() if how == "detach" else features, labels)

    module = Stepping(step, body=nn.Linear(8, 8), fc=nn.Linear(8, 4))
    if how == "optimizer":
        module.configure_optimizers = lambda: torch.optim.SGD(module.fc.parameters(), 0.0)
    predictive = start(copy.deepcopy(module), X, Y, calibration="predictive", overwrite=True)
    assert start(module, X, Y).scale == pytest.approx(predictive.scale)


@pytest.mark.parametrize("priors", ["empirical", "uniform"])
def test_the_gain_that_is_checked_for_is_the_share_of_the_loss_removed_on_new_rows(priors, monkeypatch):
    solutions, solve = [], Classification.solve
    monkeypatch.setattr(Classification, "solve", lambda *args: solutions.append(solve(*args)) or solutions[-1])
    (inputs, labels), head = blobs(4000, distance=0.5), nn.Linear(8, 4)
    init_head(head, [(inputs[:1001], labels[:1001])], calibration="predictive", priors=priors)
    loss = F.cross_entropy(head(inputs[1001:]), labels[1001:]).item()
    assert solutions[0].skill == pytest.approx(1 - loss / math.log(4), abs=0.05)


def test_label_smoothing_counts_for_a_probe_that_trains_but_not_for_one_that_predicts():
    def smoothed(module, inputs, labels):
        return F.cross_entropy(module.fc(inputs.detach()), labels, label_smoothing=0.3)

    training, predicting = (Stepping(smoothed, fc=nn.Linear(8, 4)) for _ in range(2))
    assert "scaled by" in str(start(training, X, Y))
    assert smoothed(training, X, Y) < 1.2
    assert not start(predicting, X, Y, settings={"max_epochs": 0}).notes


def test_a_clone_with_a_loss_of_its_own_is_no_copy():
    def step(module, inputs, labels):
        return classify(module, inputs, labels) + F.cross_entropy(module.clone(inputs), 3 - labels)

    module = Stepping(step, fc=(head := nn.Linear(8, 4)), clone=copy.deepcopy(head))
    before = snapshot(module.clone)
    start(module, X, Y, head="fc")
    assert snapshot(module.clone) == before


@pytest.mark.parametrize(
    "unsupervised",
    [
        lambda module, inputs, logits: F.cross_entropy(logits, logits.argmax(1)),
        lambda module, inputs, logits: F.mse_loss(logits.softmax(1), module.teacher(inputs).softmax(1)),
    ],
)
def test_unlabelled_samples_are_left_out_although_the_loss_labels_them(unsupervised):
    def step(module, inputs, labels):
        logits, known = module.fc(inputs), labels >= 0
        return F.cross_entropy(logits[known], labels[known]) + unsupervised(module, inputs[~known], logits[~known])

    module = Stepping(step, fc=(head := nn.Linear(8, 4)), teacher=copy.deepcopy(head).requires_grad_(False))
    is_known = torch.arange(400) % 3 == 0
    assert "Its copies" in str(start(module, X, Y.where(is_known, -1), **EXACT))
    assert_exact_head(nn.Identity(), module.teacher, X[is_known], Y[is_known])


@pytest.mark.parametrize("is_probe", [False, True])
@pytest.mark.parametrize("strength", [1e-5, 0.02])
def test_a_penalty_on_the_weights_counts(strength, is_probe):
    def step(module, inputs, labels):
        inputs = inputs.detach() if is_probe else inputs
        return classify(module, inputs, labels) + strength * module.fc.weight.square().sum()

    report = start(module := Stepping(step, fc=nn.Linear(8, 4)), X / 30, Y)
    assert ("scaled by" in str(report)) == (strength == 0.02)
    assert step(module, X / 30, Y) < math.log(4)
    assert accuracy(module.fc, X / 30, Y) > 0.95


@pytest.mark.parametrize("watch", [lambda features: features.register_hook(torch.neg), torch.Tensor.retain_grad])
def test_a_step_that_hooks_the_gradient_of_its_features(watch):
    def step(module, inputs, labels):
        watch(inputs)
        return classify(module, inputs, labels)

    start(module := Stepping(step, fc=nn.Linear(8, 4)), X, Y, **EXACT)
    assert_exact_head(nn.Identity(), module.fc, X, Y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda outputs, x, y: F.cross_entropy(outputs[:, :4], y) + F.smooth_l1_loss(outputs[:, 4:], x[:, :3]),
        lambda outputs, x, y: F.cross_entropy(outputs[:, 3:], y) + 0.01 * F.mse_loss(outputs[:, :3], -x[:, :3].abs()),
        lambda outputs, x, y: F.cross_entropy(outputs[:, :4], y) + 0.3 * F.cross_entropy(outputs[:, 4:], y % 3),
    ],
)
def test_several_tasks_in_one_layer_are_refused(loss):
    module = Stepping(lambda m, x, y: loss(m.fc(x), x, y), fc=nn.Linear(8, 7))
    with pytest.raises(HeadInitError, match=r"`fc` cannot be solved\. Its outputs serve several tasks"):
        start(module, X, Y)


def test_outputs_that_the_loss_leaves_out_are_no_second_task():
    module = Stepping(lambda m, x, y: F.cross_entropy(m.fc(x)[:, :4], y), fc=nn.Linear(8, 7))
    assert start(module, X, Y).absent_classes == (4, 5, 6)


def test_a_head_of_another_kind_is_named_rather_than_the_layer_before_it():
    def step(module, inputs, labels):
        return F.cross_entropy(module.fc(module.hidden(inputs).relu()[..., None])[..., 0], labels)

    with pytest.raises(HeadInitError, match="The head is a conv1d after `hidden`"):
        start(Stepping(step, hidden=nn.Linear(8, 8), fc=nn.Conv1d(8, 4, 1)), X, Y)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=["side by side", "a batch apart"])
def test_the_frames_of_one_sample_do_not_flatter_the_score(order):
    def step(module, clips, labels):
        clips = clips.permute(order)
        logits = module.fc(clips.flatten(0, 1)).unflatten(0, clips.shape[:2]).permute(order)
        return F.cross_entropy(logits.mean(1), labels)

    clips, labels = torch.randn(120, 1, 200) + 0.01 * torch.randn(120, 6, 200), torch.arange(120) % 2
    assert start(Stepping(step, fc=nn.Linear(200, 2)), clips, labels, batch_size=120).held_out_accuracy < 0.65


def test_a_layer_with_several_tasks_is_left_beside_another_head_and_kept_if_it_is_frozen():
    def both(module, inputs, labels):
        outputs = module.both(inputs)
        return F.cross_entropy(outputs[:, :4], labels) + 0.3 * F.cross_entropy(outputs[:, 4:], labels % 3)

    module = Stepping(lambda *given: classify(*given) + both(*given), fc=nn.Linear(8, 4), both=nn.Linear(8, 7))
    before = snapshot(module.both)
    assert "`both`" in " ".join(start(module, X, Y).notes)
    assert (snapshot(module.both), accuracy(module.fc, X, Y) > 0.95) == (before, True)
    assert start(Stepping(both, both=nn.Linear(8, 7).requires_grad_(False)), X, Y).status == "kept"


def test_a_penalty_on_the_weights_leaves_the_check_against_the_prediction_on():
    def step(module, inputs, labels):
        return classify(module, module.drop(inputs), labels) + 0 * module.fc.weight.sum()

    inputs = torch.cat([0.02 * X + 5, blobs(400, distance=0.8, seed=1)[0]], 1)
    assert "dropout on" in str(start(Stepping(step, drop=nn.Dropout(0.2), fc=nn.Linear(16, 4)), inputs, Y, ridge=1e-5))


def test_an_average_inside_a_plain_object_gets_the_head():
    module = Stepping(classify, fc=nn.Linear(8, 4))
    module.average = types.SimpleNamespace(ema=copy.deepcopy(module.fc))
    start(module, X, Y)
    assert accuracy(module.average.ema, X, Y) > 0.95


@pytest.mark.parametrize("with_head", [True, False])
def test_a_copy_of_the_backbone_gets_the_statistics_only_beside_a_copy_of_the_head(with_head):
    body, head = network(norm=True)
    module = Stepping(lambda m, x, y: classify(m, m.body(x), y), body=body, fc=head)
    module.copies = [copy.deepcopy(part).eval() for part in (body, head)[: 1 + with_head]]
    start(module, 5 * X + 20, Y)
    assert bool(module.copies[0][1].running_mean.any()) == with_head


def test_a_backbone_with_several_learning_rates_can_be_skipped(capsys):
    module = Toy()
    rates = {module.body[0].weight: 0.1, module.body[0].bias: 0.2, module.head.weight: 1, module.head.bias: 1}
    module.configure_optimizers = lambda: torch.optim.SGD([{"params": each, "lr": lr} for each, lr in rates.items()])
    run = trainer(RGCHeadInit(disable_head_lr_multiplier=True, on_unsupported="skip"), max_epochs=1)
    run.fit(module, loader())
    assert [group["lr"] for group in run.optimizers[0].param_groups] == [0.1, 0.2, 1, 1]
    assert capsys.readouterr().out.count("several learning rates") == 1


def test_a_regression_that_is_scaled_down_keeps_its_mean_and_reports_its_scale():
    def step(module, inputs, targets):
        return F.mse_loss(module.fc(inputs)[:, 0], targets) + 8 * X[:, 0].var() * module.fc.weight.square().sum()

    report = start(module := Stepping(step, fc=nn.Linear(8, 1)), X, X[:, 0] + 50)
    assert report.scale == 1 / 16
    torch.testing.assert_close(module.fc.weight[0, 0].item(), 1 / 16, rtol=0.02, atol=0)
    assert module.fc(X).mean().item() == pytest.approx(X[:, 0].mean().item() + 50, abs=0.3)


def test_a_run_of_no_steps_gets_the_calibrated_head():
    scales = [
        start(Stepping(classify, fc=nn.Linear(8, 4)), X, Y, settings={"max_epochs": epochs}, **options).scale
        for epochs, options in ((0, {}), (1, {"calibration": "predictive"}), (1, {}))
    ]
    assert scales[0] == scales[1] > scales[2]
