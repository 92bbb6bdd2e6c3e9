"""Modules and data that were not written with the callback in mind."""

import warnings
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import nn
from torch.utils import data
from torchmetrics.classification import MulticlassAccuracy

from rgc_lightning import RGCHeadInit
from rgc_lightning.heads import HeadInitError
from tests.toys import CLASSES, EXACT, HIDDEN, Toy, accuracy, assert_exact_head, blobs, loader, snapshot, trainer

X, Y = blobs()


def with_step(step, **settings):
    return type("Module", (Toy,), {"training_step": step})(**settings)


def solve(module, batches, **options):
    callback = RGCHeadInit(**options)
    trainer(callback).fit(module, batches)
    return callback.report


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    "loss",
    [
        LabelSmoothingCrossEntropy(),
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]), label_smoothing=0.1),
        nn.MultiMarginLoss(),
        lambda logits, labels: {"loss": F.binary_cross_entropy_with_logits(logits, F.one_hot(labels, 4).float())},
    ],
)
def test_preprocessing_in_the_step_is_followed_under_any_loss(loss):
    module = with_step(lambda self, batch: loss(self.logits(batch[0].div_(255)), batch[1]))
    assert not solve(module, loader(255 * X, Y), **EXACT).notes
    assert_exact_head(module.body, module.head, X, Y)


def test_transfer_hooks_run_whoever_owns_them():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(X - 3, Y)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return {"x": batch[0] + 1, "target": batch[1]}

    class Module(Toy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"x": batch["x"] + 2}

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.logits(batch["x"]), batch.pop("target"))

    module = Module()
    solve(module, Data(), **EXACT)
    assert_exact_head(module.body, module.head, X, Y)


def test_an_iterable_data_set_from_the_module_itself():
    module = Toy()
    module.train_dataloader = lambda: data.DataLoader(Stream(list(zip(X, Y, strict=True))), 16)
    solve(module, None, **EXACT)
    assert_exact_head(module.body, module.head, X, Y)


@pytest.mark.parametrize("ignored", [-100, -1, 255])
def test_rows_that_the_loss_ignores_are_left_out(ignored):
    module = with_step(lambda self, batch: F.cross_entropy(self.logits(batch[0]), batch[1], ignore_index=ignored))
    assert solve(module, loader(X, Y.where(torch.arange(120) < 80, ignored)), **EXACT).rows == 80
    assert_exact_head(module.body, module.head, X[:80], Y[:80])


def test_labels_that_the_step_renumbers_are_the_losses():
    module = with_step(lambda self, batch: F.cross_entropy(self.logits(batch[0]), batch[1] - 1))
    solve(module, loader(X, Y + 1), **EXACT)
    assert_exact_head(module.body, module.head, X, Y)


@pytest.mark.parametrize(("classes", "shift", "gain"), [(3, 1, 1), (2, 1, 2)])
def test_labels_that_start_at_minus_one_are_classes_if_the_step_renumbers_them(classes, shift, gain):
    inputs, labels = blobs(classes=classes)
    module = with_step(
        lambda self, batch: F.cross_entropy(self.logits(batch[0]), (batch[1] + shift) // gain), outputs=classes
    )
    solve(module, loader(inputs, gain * labels - shift), **EXACT)
    assert_exact_head(module.body, module.head, inputs, labels)


def test_mostly_ignored_rows_do_not_look_sorted_to_batch_norm():
    labels = Y.where(torch.arange(120) % 5 == 0, -100)
    assert solve(Toy(norm=True), loader(X, labels, batch_size=40)).rows == 24


def test_a_penalty_on_the_logits_or_on_the_input_gradient_changes_nothing():
    def step(self, batch):
        logits = self.logits(batch[0].requires_grad_())
        loss = F.cross_entropy(logits, batch[1]) + 0.05 * logits.square().mean()
        return loss + torch.autograd.grad(loss, batch[0], create_graph=True)[0].square().sum()

    solve(module := with_step(step), loader(), **EXACT)
    assert_exact_head(module.body, module.head, X, Y)


def test_a_ranking_loss_on_one_logit():
    def step(self, batch):
        scores = self.logits(batch[0])
        return F.softplus(scores[batch[1] == 0] - scores[batch[1] == 1].T).mean()

    inputs, labels = blobs(classes=2)
    solve(module := with_step(step, outputs=1), loader(inputs, labels.float()))
    assert ((module.eval().logits(inputs)[:, 0] > 0) == labels).float().mean() > 0.95


def test_several_softmaxes_in_one_layer_are_refused():
    module = with_step(lambda self, batch: F.cross_entropy(self.logits(batch[0]).view(-1, 2), batch[1].view(-1)))
    with pytest.raises(HeadInitError, match="several tasks"):
        solve(module, loader(X, torch.stack([Y // 2, Y % 2], 1)))


def test_a_head_that_the_first_batch_does_not_use_is_named():
    module = Toy()
    module.rare = nn.Linear(HIDDEN, 2)
    assert "keep their weights: `rare`" in str(solve(module, loader()))


def test_a_single_logit():
    def step(self, batch):
        return F.binary_cross_entropy_with_logits(self.logits(batch[0])[:, 0], batch[1].float())

    inputs, labels = blobs(classes=2)
    module = with_step(step, outputs=1)
    solve(module, loader(inputs, labels))
    assert ((module.eval().logits(inputs)[:, 0] > 0) == labels).float().mean() > 0.95


@pytest.mark.parametrize("backward", [lambda self, loss: self.manual_backward(loss), lambda _, loss: loss.backward()])
def test_manual_optimisation_takes_no_step(backward):
    def step(self, batch):
        backward(self, F.cross_entropy(self.logits(batch[0]), batch[1]))
        pytest.fail("the step went on to its optimiser")

    module = with_step(step)
    module.automatic_optimization = False
    solve(module, loader(), **EXACT)
    assert_exact_head(module.body, module.head, X, Y)


def test_metrics_counters_and_lists_are_as_they_were():
    def step(self, batch):
        logits = self.logits(batch[0])
        self.steps += 1
        self.outputs.append(self.metric(logits, batch[1]))
        self.log("accuracy", self.metric)
        return F.cross_entropy(logits, batch[1])

    module = with_step(step)
    module.steps, module.outputs, module.metric = 0, [], MulticlassAccuracy(CLASSES)
    solve(module, loader())
    assert (module.steps, module.outputs, module.metric.update_count, int(module.metric.tp.sum())) == (0, [], 0, 0)
    assert "log" not in vars(module)


def mixup_by_two_losses(self, batch):
    logits = self.logits(0.2 * batch[0] + 0.8 * batch[0].flip(0))
    return 0.2 * F.cross_entropy(logits, batch[1]) + 0.8 * F.cross_entropy(logits, batch[1].flip(0))


def mixup_by_timm(self, batch):
    inputs, targets = Mixup(0.8, num_classes=CLASSES)(*batch)
    return SoftTargetCrossEntropy()(self.logits(inputs), targets)


def soft_step(self, batch):
    return SoftTargetCrossEntropy()(self.logits(batch[0]), batch[1])


def mixing_collate(rows):
    return Mixup(0.8, num_classes=CLASSES)(*data.default_collate(rows))


@pytest.mark.parametrize(
    ("step", "collate"), [(mixup_by_two_losses, None), (mixup_by_timm, None), (soft_step, mixing_collate)]
)
def test_mixed_features_get_the_label_that_dominates_them(step, collate):
    module = with_step(step)
    assert "mixup" in str(solve(module, loader(collate_fn=collate, drop_last=True)))
    assert accuracy(module, X, Y) > 0.95


def test_a_clean_loader_serves_a_step_that_wants_soft_labels():
    module = with_step(soft_step)
    solve(module, loader(collate_fn=mixing_collate), dataloader=loader(), **EXACT)
    assert_exact_head(module.body, module.head, X, Y)


def test_several_loaders_work_through_the_escape_hatches():
    module = with_step(lambda self, batch: F.cross_entropy(self.logits(batch["a"][0]), batch["a"][1]))
    hatches = {"get_labels": lambda batch: batch["kind"], "forward": lambda self, batch: self.logits(batch["row"])}
    solve(module, {"a": loader(), "b": loader()}, dataloader=[{"row": X, "kind": Y}], **hatches, **EXACT)
    assert_exact_head(module.body, module.head, X, Y)


def test_a_teacher_and_a_contrastive_projection_are_not_taken_for_heads():
    def step(self, batch):
        features = self.body(batch[0])
        logits = self.head(features)
        with torch.no_grad():
            soft = self.teacher(features).softmax(1)
        projected = F.normalize(self.projection(features))
        spread = F.cross_entropy(projected @ projected.T, torch.arange(len(projected)))
        return F.cross_entropy(logits, batch[1]) + 0.5 * F.cross_entropy(logits, soft) + spread

    module = with_step(step)
    module.teacher, module.projection = nn.Linear(HIDDEN, CLASSES), nn.Linear(HIDDEN, 16)
    assert solve(module, loader(), **EXACT).heads == ("head",)
    assert_exact_head(module.body, module.head, X, Y)


def test_of_two_tasks_the_named_head_gets_its_own_labels():
    def step(self, batch):
        features = self.body(batch[0])
        return F.cross_entropy(self.head(features), batch[1]) + F.cross_entropy(self.parity(features), batch[2])

    module = with_step(step)
    module.parity = nn.Linear(HIDDEN, 2)
    before = snapshot(module.head)
    solve(module, loader(X, Y, Y % 2), head="parity", **EXACT)
    assert snapshot(module.head) == before
    assert_exact_head(module.body, module.parity, X, Y % 2)


@pytest.mark.parametrize(
    ("module", "batches", "cause"),
    [
        (Toy, lambda: iter(loader()), "dataloader="),
        (Toy, lambda: data.DataLoader(Stream(zip(X, Y, strict=True)), 16), "dataloader="),
        (Toy, lambda: {"a": loader(), "b": loader()}, "several loaders"),
        (Toy, lambda: loader(X, Y + 1), "out of range"),
        (Toy, lambda: loader(X * torch.inf, Y), "NaN or infinite"),
        (Toy, lambda: loader(X[:0], Y[:0]), "empty"),
        (lambda: with_step(lambda self, dataloader_iter: None), loader, "forward="),
    ],
)
def test_refusals(module, batches, cause):
    module = module()
    before = snapshot(module)
    with pytest.raises(ValueError, match=cause):
        solve(module, batches())
    assert snapshot(module) == before


@pytest.mark.parametrize("classes", [2, 10])
def test_class_weights_set_the_priors_and_with_smoothing_move_no_label(classes):
    inputs, labels = blobs(100 * classes, classes=classes)
    rare = (labels == 0) | (torch.arange(len(labels)) < 4 * classes)
    loss = nn.CrossEntropyLoss(1 / labels[rare].bincount(), label_smoothing=0.1)
    module = with_step(lambda self, batch: loss(self.logits(batch[0]), batch[1]), outputs=classes)
    assert not solve(
        module, loader(inputs[rare], labels[rare], batch_size=200), **EXACT | {"priors": "empirical"}
    ).notes
    module.head.bias.data += torch.tensor(classes).log()
    assert_exact_head(module.body, module.head, inputs[rare], labels[rare])


def test_a_temperature_after_the_head_is_allowed_for():
    plain, hot = Toy(), with_step(lambda self, batch: F.cross_entropy(30 * self.logits(batch[0]), batch[1]))
    hot.load_state_dict(plain.state_dict())
    for module in (plain, hot):
        solve(module, loader(), overwrite=True)
    torch.testing.assert_close(30 * hot.head.weight, plain.head.weight)


def test_sigmoids_start_under_the_loss_of_the_class_frequencies():
    def loss(logits, labels):
        return F.binary_cross_entropy_with_logits(logits, F.one_hot(labels, 30).float())

    inputs, labels = blobs(600, classes=30)
    module = with_step(lambda self, batch: loss(self.logits(batch[0]), batch[1]), outputs=30)
    solve(module, loader(inputs, labels))
    assert loss(module.eval().logits(inputs), labels) < loss(torch.full((600, 30), 1 / 30).logit(), labels)


def test_an_ordinal_head_learns_each_threshold():
    def step(self, batch):
        return F.binary_cross_entropy_with_logits(self.logits(batch[0]), (torch.arange(4) <= batch[1][:, None]).float())

    solve(module := with_step(step), loader())
    assert ((module.eval().logits(X) > 0).sum(1) - 1 == Y).float().mean() > 0.95


def test_nested_state_generators_teachers_and_schedulers_are_as_they_were():
    def step(self, batch):
        self.seen["train"].append(self.rng.random())
        self.meter.count += 1
        self.teacher.weight.mul_(0.9)
        self.lr_schedulers().step()
        self.manual_backward(F.cross_entropy(self.logits(batch[0]), batch[1]))

    module = with_step(step)
    module.automatic_optimization = False
    module.seen, module.meter, module.rng = {"train": []}, SimpleNamespace(count=0), np.random.default_rng(0)
    module.teacher = nn.Linear(2, 2).requires_grad_(False)
    optimizer, teacher = torch.optim.SGD(module.parameters(), 0.1), module.teacher.weight.clone()
    module.configure_optimizers = lambda: ([optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)])
    with warnings.catch_warnings(action="ignore"):
        solve(module, loader())
    assert (module.seen, module.meter.count, optimizer.param_groups[0]["lr"]) == ({"train": []}, 0, 0.1)
    assert module.rng.random() == np.random.default_rng(0).random()
    assert torch.equal(module.teacher.weight, teacher)


def test_a_wrapped_one_shot_stream_is_refused_and_a_streams_own_generator_is_put_back():
    with pytest.raises(HeadInitError, match="dataloader="):
        solve(Toy(), data.DataLoader(data.ChainDataset([Stream(zip(X, Y, strict=True))]), 16))

    class Shuffling(Stream):
        def __iter__(self):
            return ((X[index], Y[index]) for index in self.rows.permutation(120))

    streams = [Shuffling(np.random.default_rng(0)) for _ in range(2)]
    solve(Toy(), data.DataLoader(streams[0], 16))
    trainer().fit(Toy(), data.DataLoader(streams[1], 16))
    assert streams[0].rows.random() == streams[1].rows.random()


class SkippingFirst(Toy):
    def __init__(self, skipped):
        super().__init__()
        self.skipped = skipped

    def training_step(self, batch, batch_idx):
        return None if batch_idx < self.skipped else F.cross_entropy(4 * self.logits(batch[0]), batch[1])


def test_a_step_that_skips_its_first_batches_is_solved_from_the_rest_at_its_temperature():
    inputs, labels = blobs()
    late, prompt = SkippingFirst(2), SkippingFirst(0)
    prompt.load_state_dict(late.state_dict())
    every = list(zip(inputs.split(20), labels.split(20), strict=True))
    trainer(RGCHeadInit(dataloader=every)).fit(late, loader())
    trainer(RGCHeadInit(dataloader=every[2:])).fit(prompt, loader())
    torch.testing.assert_close(late.state_dict(), prompt.state_dict())


def test_a_step_that_skips_every_batch_is_refused_as_such():
    with pytest.raises(HeadInitError, match="gave no loss"):
        trainer(RGCHeadInit()).fit(SkippingFirst(100), loader(batch_size=4))
