"""What a head has learned is never lost, and a fresh head is never taken for a trained one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn

from rgc_lightning import GatedSoftmax, init_head
from rgc_lightning.capture.layers import Head
from rgc_lightning.tasks.learned import learned_outputs
from rgc_lightning.tasks.task import Solution
from tests.toys import Stepping, accuracy, blobs, snapshot, start

X, Y = blobs(600, 32, classes=10, distance=0.7)


def trained(head, inputs, targets, loss=F.cross_entropy):
    optimizer = torch.optim.Adam(head.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        loss(head(inputs), targets).backward()
        optimizer.step()
    return head


def grown(old, outputs, zero_bias=False):
    head = nn.Linear(old.in_features, outputs, old.bias is not None)
    if zero_bias:
        nn.init.normal_(head.weight, std=0.02), nn.init.zeros_(head.bias)
    for new, kept in zip(head.parameters(), old.parameters(), strict=True):
        new.data[: len(kept)] = kept.data
    return head


def timm_like(layer):
    nn.init.trunc_normal_(layer.weight, std=0.02), nn.init.zeros_(layer.bias)


@pytest.mark.parametrize(
    "initialise", [nn.Linear.reset_parameters, timm_like, lambda fc: nn.init.xavier_uniform_(fc.weight)]
)
@pytest.mark.parametrize(("width", "outputs"), [(16, 2), (64, 1), (64, 2), (512, 2), (32, 10)])
def test_none_of_a_thousand_fresh_heads_is_taken_for_trained(initialise, width, outputs):
    inputs, labels = blobs(200, width, max(2, outputs), distance=3)
    init_head(layer := nn.Linear(width, outputs), [(inputs, labels)], verbose=False)
    head, everything = Head("", layer), torch.ones(outputs, dtype=torch.bool)
    descent = torch.stack([inputs[labels == label].mean(0) - inputs.mean(0) for label in labels.unique()])[-outputs:]
    solution = Solution(head=head.read(), ridge=1, rows=200, classes=2, present=everything, descent=descent.double())
    layer.reset_parameters()
    for _ in range(1000):
        initialise(layer)
        assert not learned_outputs(head, head.read(), solution, outputs > 1).any()


@pytest.mark.parametrize("classes", [[3], [3, 4], [0, 1, 2, 3, 4], list(range(10))])
def test_a_trained_head_is_kept_whichever_of_its_classes_the_data_has(classes):
    head, rows = trained(nn.Linear(32, 10), X, Y), torch.isin(Y, torch.tensor(classes))
    before = snapshot(head)
    assert init_head(head, [(X[rows], Y[rows])]).status == "kept"
    assert snapshot(head) == before


def test_a_trained_head_keeps_absent_classes_even_if_it_fails_on_the_present_ones():
    head, (inputs, labels) = trained(nn.Linear(32, 10), X, Y), (X[Y < 2], 1 - Y[Y < 2])
    before = head.weight[2:].clone()
    init_head(head, [(inputs, labels)])
    assert torch.equal(head.weight[2:], before)
    assert accuracy(head, inputs, labels) > 0.9


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "initialise", [nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.orthogonal_, nn.init.zeros_]
)
def test_an_absent_class_of_a_head_with_a_usual_initialiser_is_not_taken_for_trained(initialise, bias):
    initialise((head := nn.Linear(32, 11, bias)).weight)
    assert init_head(head, [(X, Y)]).absent_classes == (10,)


@pytest.mark.parametrize("width", [4, 16, 128])
def test_a_head_that_has_converged_on_a_hard_task_is_kept(width):
    labels = torch.arange(20_000) % 2
    inputs = torch.randn(20_000, width) + 0.5 / width**0.5 * labels[:, None]
    head = trained(nn.Linear(width, 2), inputs, labels)
    assert accuracy(head, inputs, labels) < 0.63
    assert init_head(head, [(inputs, labels)]).status == "kept"


@pytest.mark.parametrize(
    ("loss", "targets"), [(F.mse_loss, X[:, :3] + 1), (F.binary_cross_entropy_with_logits, (X[:, :3] > 0).float())]
)
def test_other_tasks_keep_their_trained_outputs_and_solve_added_ones(loss, targets):
    old = trained(nn.Linear(32, 2), X, targets[:, :2], loss)
    assert init_head(old, [(X, targets[:, :2])], loss=loss).status == "kept"
    init_head(head := grown(old, 3), [(X, targets)], loss=loss)
    assert torch.equal(head.weight[:2], old.weight)
    assert loss(head(X)[:, 2], targets[:, 2]) < 0.2


def test_a_frozen_head_is_left_alone_unless_overwritten():
    module = Stepping(lambda m, x, y: F.cross_entropy(m.fc(x), y), fc=nn.Linear(32, 10).requires_grad_(False))
    before = snapshot(module)
    assert "frozen" in str(start(module, X, Y))
    assert snapshot(module) == before
    assert start(module, X, Y, overwrite=True).status == "solved"


def test_of_two_heads_the_trained_one_is_kept_and_the_fresh_one_solved():
    def step(module, inputs, labels):
        return F.cross_entropy(module.old(inputs), labels) + F.cross_entropy(module.new(inputs), labels // 5)

    module = Stepping(step, old=trained(nn.Linear(32, 10), X, Y), new=nn.Linear(32, 2))
    before = snapshot(module.old)
    assert "`old`: It is trained already" in str(start(module, X, Y))
    assert snapshot(module.old) == before
    assert accuracy(module.new, X, Y // 5) > 0.75


def test_a_trained_gated_head_is_kept():
    assert init_head(trained(GatedSoftmax(32, 10, hidden=4), X, Y), [(X, Y)]).status == "kept"


@pytest.mark.parametrize("only_new", [False, True])
@pytest.mark.parametrize(("old_classes", "bias", "zero_bias"), [(8, True, False), (9, True, True), (5, False, False)])
def test_added_classes_start_well_and_the_old_ones_keep_their_weights(only_new, old_classes, bias, zero_bias):
    is_old = old_classes > Y
    old = trained(nn.Linear(32, old_classes, bias), X[is_old], Y[is_old])
    module = Stepping(lambda m, x, y: F.cross_entropy(m.fc(x), y), fc=grown(old, 10, zero_bias))
    rows = ~is_old | (not only_new)
    assert start(module, X[rows], Y[rows]).status == "solved"
    assert all(
        torch.equal(new[:old_classes], kept) for new, kept in zip(module.fc.parameters(), old.parameters(), strict=True)
    )
    unseen, labels = blobs(2000, 32, classes=10, distance=0.7, seed=1)
    for group in (labels < old_classes, labels >= old_classes):
        assert accuracy(module.fc, unseen[group], labels[group]) > 0.75
    assert init_head(copy.deepcopy(module.fc), [(X, Y)]).status == "kept"


def test_old_classes_without_rows_keep_over_half_of_a_joint_fits_accuracy_on_overlapping_features():
    inputs, labels = blobs(6000, 64, classes=10, distance=0.3)
    inputs = (inputs + 1).relu() * (0.2 * torch.randn(6000, 1)).exp()  # as after a ReLU and pooling
    old = trained(nn.Linear(64, 5), inputs[labels < 5], labels[labels < 5])
    init_head(head := grown(old, 10), [(inputs[labels >= 5], labels[labels >= 5])])
    joint = LogisticRegression(max_iter=500).fit(inputs, labels)
    for group in (labels < 5, labels >= 5):
        assert accuracy(head, inputs[group], labels[group]) > 0.5 * joint.score(inputs[group], labels[group])


def test_with_all_the_data_added_classes_start_nearly_as_well_as_a_joint_logistic_regression():
    inputs, labels = blobs(3000, 64, classes=10, distance=0.3)
    init_head(head := grown(trained(nn.Linear(64, 7), inputs[labels < 7], labels[labels < 7]), 10), [(inputs, labels)])
    joint, (inputs, labels) = LogisticRegression().fit(inputs, labels), blobs(3000, 64, 10, distance=0.3, seed=1)
    for group in (labels < 7, labels >= 7):
        assert accuracy(head, inputs[group], labels[group]) > 0.85 * joint.score(inputs[group], labels[group])


@pytest.mark.parametrize("only_new", [False, True])
@pytest.mark.parametrize("initialise", [nn.init.xavier_normal_, lambda weight: nn.init.normal_(weight, std=0.02)])
def test_added_classes_with_another_usual_initialiser_are_found(initialise, only_new):
    inputs, labels = blobs(600, 128, classes=10, distance=0.5)
    old, head = trained(nn.Linear(128, 8), inputs[labels < 8], labels[labels < 8]), nn.Linear(128, 10)
    initialise(head.weight)
    head.weight.data[:8], head.bias.data[:8] = old.weight.data, old.bias.data
    rows = (labels >= 8) | (not only_new)
    init_head(head, [(inputs[rows], labels[rows])])
    assert torch.equal(head.weight[:8], old.weight)
    assert min(accuracy(head, inputs[group], labels[group]) for group in (labels < 8, labels >= 8)) > 0.75


@pytest.mark.parametrize("std", [2e-5, 0.1, 3])
def test_a_fresh_head_of_any_scale_is_solved_if_the_data_has_most_classes(std):
    inputs, labels = blobs(450, 128, classes=9)
    for _ in range(5):
        nn.init.normal_((head := nn.Linear(128, 10)).weight, std=std)
        report = init_head(head, [(inputs, labels)])
        assert (report.absent_classes, report.notes) == ((9,), ())


@pytest.mark.parametrize("classes", [[3], [3, 4]])
def test_a_trained_regression_is_kept_on_data_of_one_or_two_values(classes):
    inputs, labels = blobs(600, 128, classes=10, distance=0.3)
    inputs, ages, rows = inputs.add(1).relu(), 20.0 + labels[:, None], torch.isin(labels, torch.tensor(classes))
    head = trained(nn.Linear(128, 1), inputs, ages, F.mse_loss)
    assert init_head(head, [(inputs[rows], ages[rows])]).status == "kept"
    assert init_head(nn.Linear(128, 1), [(inputs, ages)]).status == "solved"


def test_a_regression_is_not_solved_on_constant_targets():
    assert "all the same" in str(init_head(nn.Linear(32, 1), [(X, torch.full((600,), 3.0))]))
    assert init_head(nn.Linear(32, 1), [(X, 40.7 + 5e-4 * X[:, 0])]).status == "solved"


def test_the_report_says_when_a_head_that_was_trained_on_other_labels_is_replaced():
    inputs, labels = blobs(600, 128, classes=10)
    head = trained(nn.Linear(128, 10), inputs + 3 * inputs[labels // 5], labels)
    assert "looked trained" in str(init_head(head, [(inputs.flip(1), labels)]))


def test_a_frozen_weight_is_kept_although_its_bias_trains():
    module = Stepping(lambda m, x, y: F.cross_entropy(m.fc(x), y), fc=nn.Linear(32, 10))
    module.fc.weight.requires_grad_(False)
    assert start(module, X, Y).status == "kept"


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.xavier_normal_,
        nn.init.orthogonal_,
        lambda weight: nn.init.kaiming_normal_(weight, mode="fan_out"),
        *(lambda weight, std=std: nn.init.normal_(weight, std=std) for std in (0.02, 0.01, 0.001)),
    ],
)
def test_a_head_with_a_usual_initialiser_is_fresh_although_the_data_has_few_classes(initialise):
    initialise((head := nn.Linear(128, 100)).weight)
    assert init_head(head, [blobs(60, 128, classes=3)]).absent_classes == tuple(range(3, 100))


def test_weights_of_no_usual_variance_are_kept_for_the_classes_that_the_data_lacks():
    nn.init.normal_((head := nn.Linear(128, 100)).weight, std=(1.3 / 128) ** 0.5)
    before = head.weight[3:].clone()
    init_head(head, [blobs(60, 128, classes=3)])
    assert torch.equal(head.weight[3:], before)


def test_a_head_after_a_frozen_one_is_solved_and_the_running_statistics_stay():
    def step(module, inputs, labels):
        features = module.norm(inputs)
        return F.cross_entropy(module.old(features), labels) + F.cross_entropy(module.new(features), labels // 5)

    module = Stepping(step, norm=nn.BatchNorm1d(32), old=nn.Linear(32, 10), new=nn.Linear(32, 2))
    module.old.weight.requires_grad_(False)
    assert "`old`: It is frozen" in str(start(module, X, Y, settings={"max_epochs": 0}))
    assert accuracy(nn.Sequential(module.norm, module.new), X, Y // 5) > 0.7
    assert not module.norm.running_mean.any()  # the kept head goes with the old statistics


def test_added_classes_follow_a_shift_of_the_old_ones_and_an_absent_one_never_wins():
    old, heads = trained(nn.Linear(32, 8), X[Y < 8], Y[Y < 8]), []
    for shift in (0, 7):
        old.bias.data += shift
        init_head(head := grown(old, 11), [(X, Y)])
        heads.append(head(X).softmax(1))
    torch.testing.assert_close(*heads, rtol=0, atol=1e-4)
    assert (heads[0].argmax(1) < 10).all()


def test_a_bias_that_is_frozen_at_zero_stays_so_and_the_weight_is_solved():
    module = Stepping(lambda m, x, y: F.cross_entropy(m.fc(x), y), fc=nn.Linear(32, 10))
    nn.init.zeros_(module.fc.bias).requires_grad_(False)
    start(module, X, Y)
    assert accuracy(module.fc, X, Y) > 0.9
    assert not module.fc.bias.any()


def test_a_rare_last_class_of_a_trained_head_is_not_taken_for_an_added_one():
    inputs, labels = blobs(900, 256, classes=9, distance=0.5)
    inputs, labels[:3] = inputs.relu(), 9
    inputs[:3] = inputs[3].roll(1) + 0.1 * torch.randn(3, 256)
    for _ in range(5):
        nn.init.xavier_uniform_((head := nn.Linear(256, 10)).weight)
        optimizer = torch.optim.Adam(head.parameters(), 3e-3)
        for _ in range(25):
            optimizer.zero_grad()
            F.cross_entropy(head(inputs), labels).backward()
            optimizer.step()
        assert init_head(head, [(inputs, labels)]).status == "kept"
