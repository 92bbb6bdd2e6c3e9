import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from rgc_lightning import GatedSoftmax, init_head
from rgc_lightning.heads import HeadInitError
from tests.toys import CLASSES, EXACT, FEATURES, HIDDEN, accuracy, assert_exact_head, blobs, loader, network, snapshot

X, Y = blobs()


class Wired(nn.Module):
    """Named layers with any forward."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, inputs):
        return self.wiring(self, inputs)


class Squashed(nn.Linear):
    def forward(self, features):
        return super().forward(features.tanh())


def linear(inputs=FEATURES):
    return nn.Linear(inputs, CLASSES)


def tied():
    model = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "batches",
    [
        pytest.param(loader(), id="loader"),
        pytest.param([(X[:50], Y[:50]), None, (X[50:], Y[50:])], id="list"),
        pytest.param((batch for batch in [(X, Y)]), id="generator"),
        pytest.param([{"image": X, "label": Y, "id": Y}], id="dict"),
        pytest.param([(X, F.one_hot(Y))], id="one-hot"),
        pytest.param([(X.double(), Y[:, None].to(torch.uint8))], id="other types"),
        pytest.param([(torch.cat([X, X * torch.nan]), torch.cat([Y, 0 * Y - 100]))], id="ignored rows"),
    ],
)
def test_writes_the_closed_form(batches, capsys):
    model = network()
    report = init_head(model, batches, **EXACT)
    assert_exact_head(*model, X, Y)
    assert (report.status, report.heads, report.rows, report.classes) == ("solved", ("1",), 120, CLASSES)
    assert capsys.readouterr().out == f"{report}\n"


def test_changes_nothing_but_the_head():
    model = network(norm=True)
    model[0][1].eval()
    model[0][0].bias.requires_grad_(False)
    weight, before = model[1].weight, snapshot(model[0])
    streams = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with torch.inference_mode():
        init_head(model, loader(shuffle=True))
    assert snapshot(model[0]) == before
    assert model[1].weight is weight
    assert torch.equal(torch.get_rng_state(), streams[0])
    assert random.getstate() == streams[1]
    assert (np.random.get_state()[1] == streams[2]).all()


def test_training_norms_get_statistics_that_fit_the_head_even_from_sorted_data():
    model, order = network(norm=True), Y.argsort()
    init_head(model, loader(5 * X[order] + 20, Y[order], batch_size=40))
    with torch.no_grad():
        hidden = model[0][0](5 * X + 20)
    torch.testing.assert_close(model[0][1].running_mean, hidden.mean(0))
    torch.testing.assert_close(model[0][1].running_var, hidden.var(0), rtol=0.1, atol=0)
    assert accuracy(model, 5 * X + 20, Y) > 0.9


def test_a_last_batch_of_one_row_is_no_trouble_for_batch_norm():
    assert init_head(network(norm=True), loader(*blobs(33))).rows == 33


def test_a_loss_is_not_left_to_broadcast_a_vector_of_targets():
    assert init_head(nn.Linear(FEATURES, 1), [(X, 3 * X[:, 0])], loss=nn.MSELoss()).scores["r2"] > 0.999


def test_groups_may_be_named_by_text():
    batches = loader(torch.randn(40, 100).repeat(3, 1), Y)
    batches.dataset.groups = [f"patient {number}" for number in range(40)] * 3
    assert init_head(nn.Linear(100, CLASSES), batches).held_out_accuracy < 0.6


def test_a_single_logit_gets_the_log_odds():
    inputs, labels = blobs(classes=2, distance=0.5)
    single, double = nn.Linear(FEATURES, 1), nn.Linear(FEATURES, 2)
    init_head(single, loader(inputs, labels.float()), overwrite=True)
    init_head(double, loader(inputs, labels), overwrite=True)
    torch.testing.assert_close(single(inputs).sigmoid()[:, 0], double(inputs).softmax(1)[:, 1])


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(lambda: network(bias=False), id="no bias"),
        pytest.param(lambda: nn.Sequential(network(), nn.LogSoftmax(1)), id="log softmax"),
        pytest.param(lambda: nn.Sequential(nn.Unflatten(1, (-1, 1, 1)), nn.Conv2d(8, 4, 1), nn.Flatten()), id="conv"),
        pytest.param(lambda: Wired(lambda m, x: m.head(x), head=linear(), unused=linear()), id="unused twin"),
        pytest.param(lambda: Wired(lambda m, x: m.head(input=x), head=linear()), id="called by keyword"),
    ],
)
def test_other_heads_classify(model):
    model = model()
    assert init_head(model, loader()).status == "solved"
    assert accuracy(model, X, Y) > 0.95


@pytest.mark.parametrize("factors", [None, 6])
def test_a_gated_head_starts_at_the_linear_heads_logits(factors):
    plain = network().eval()
    gated = nn.Sequential(plain[0], GatedSoftmax(HIDDEN, CLASSES, hidden=5, factors=factors))
    for model in (plain, gated):
        init_head(model, loader())
    torch.testing.assert_close(gated(X), plain(X))


def test_named_heads_are_each_solved_on_their_own_input():
    model = Wired(lambda m, x: m.a(x[:, :5]) + m.b(x[:, 5:]), a=linear(5), b=linear(3))
    init_head(model, loader(), head=["a", "b"], **EXACT)
    assert_exact_head(nn.Identity(), model.a, X[:, :5], Y)
    assert_exact_head(nn.Identity(), model.b, X[:, 5:], Y)


def test_an_absent_class_is_reported():
    report = init_head(network(), loader(X[Y != 1], Y[Y != 1]))
    assert report.absent_classes == (1,)
    assert "absent" in str(report)


def test_a_trained_head_is_kept_with_its_running_statistics_unless_overwritten():
    model = network(norm=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(15):
        optimizer.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        optimizer.step()
    before = snapshot(model)
    assert init_head(model, loader()).status == "kept"
    assert snapshot(model) == before
    assert init_head(model, loader(), overwrite=True).status == "solved"


def test_a_lucky_random_head_on_two_easy_classes_is_not_taken_for_trained():
    batches = [blobs(100, 64, classes=2, distance=1.0)]
    assert {init_head(nn.Linear(64, 2), batches, ridge=1, verbose=False).status for _ in range(60)} == {"solved"}


def test_a_frozen_backbone_gets_the_predictive_scale():
    model = network()
    predictive = init_head(model, loader(), calibration="predictive").scale
    model[0].requires_grad_(False)
    assert init_head(model, loader(), overwrite=True).scale == pytest.approx(predictive)


@pytest.mark.parametrize(
    ("model", "batches", "options", "cause"),
    [
        (network, [(X, Y), (X * torch.nan, Y)], {}, "NaN or infinite"),
        (network, [(X, Y + 1)], {}, "out of range"),
        (network, [(X, Y), (X, Y - 1)], {}, "out of range"),
        (network, [(X, Y + 10)], {}, "out of range"),
        (network, [(X, X[:, :CLASSES].sigmoid())], {}, "loss="),
        (network, [(X, X[:, :CLASSES].sign().long())], {}, "Targets of -1"),
        (network, [(X, F.one_hot(Y)), (X, (X[:, :CLASSES] > 0).long())], {}, "do not sum to 1"),
        (network, [(X, X[:, 0])], {}, "regression"),
        (network, [(X, ["cat"] * 120)], {}, "not numbers"),
        (network, [(X, Y[:7])], {}, "7 labels"),
        (network, [X], {}, "get_labels="),
        (network, [{"x": X, "y": Y, "label": Y}], {}, "get_labels="),
        (network, [], {}, "empty"),
        (network, loader(X[:0], Y[:0]), {}, "empty"),
        (network, [(X, Y)], {"head": "fc"}, "no module `fc`"),
        (network, [(X, Y)], {"head": "0.0"}, "not used as logits"),
        (network, [(X, Y)], {"calibration": "pretrained"}, "reference="),
        (network, [(X, Y)], {"calibration": "pretrained", "reference": nn.Linear(3, 9)}, "3 features"),
        (lambda: network(norm=True), [(X[k == Y], Y[k == Y]) for k in range(4)], {}, "sorted by class"),
        (lambda: linear(20_000), [(torch.zeros(4, 20_000), Y[:4])], {}, "16,384"),
        (lambda: parametrizations.orthogonal(linear()), [(X, Y)], {}, "parametrized"),
        (lambda: nn.utils.spectral_norm(linear()), [(X, Y)], {}, "parametrized"),
        (tied, [(X, Y)], {}, "tied"),
        (lambda: Squashed(FEATURES, CLASSES), [(X, Y)], {}, "computes neither"),
        (lambda: nn.Sequential(linear(), nn.ReLU()), [(X, Y)], {}, "not used as logits"),
        (lambda: Wired(lambda m, x: -m.a(x), a=linear()), [(X, Y)], {}, "not used as logits"),
        (lambda: Wired(lambda m, x: m.a(x) + m.b(x), a=linear(), b=linear()), [(X, Y)], {}, "`a` and `b`"),
        (lambda: Wired(lambda m, x: m.a(x) + m.a(-x), a=linear()), [(X, Y)], {}, "2 times"),
        (lambda: Wired(lambda m, x: m.a(x.view(-1, 2, 4)).relu().mean(1), a=linear(4)), [(X, Y)], {}, "relu"),
        (lambda: Wired(lambda m, x: F.linear(x, m.a.weight), a=linear()), [(X, Y)], {}, "never called"),
        (
            lambda: Wired(lambda m, x: F.linear(m.a(x), m.b.weight), a=nn.Linear(8, 32), b=linear(32)),
            [(X, Y)],
            {},
            "`b` was never called",
        ),
        (nn.Identity, [(X, Y)], {}, "no Linear"),
    ],
)
def test_refusals_name_the_cause_and_leave_the_model_alone(model, batches, options, cause):
    model = model()
    before = snapshot(model)
    with pytest.raises(ValueError, match=cause):
        init_head(model, batches, **options)
    assert snapshot(model) == before


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_is_refused():
    with pytest.raises(HeadInitError, match="TorchScript"):
        init_head(torch.jit.script(network()), loader())


def test_a_lazy_model_is_refused():
    with pytest.raises(HeadInitError, match="lazy"):
        init_head(nn.LazyLinear(CLASSES), loader())


@pytest.mark.parametrize(
    ("names", "unwanted"),
    [
        ("init_head, DetectorAdapter", "lightning torchvision transformers"),
        ("RGCHeadInit, GatedSoftmax", "timm wandb"),
    ],
)
def test_imports_stay_light(names, unwanted):
    script = f"from rgc_lightning import {names}; import sys; print(*set(sys.modules) & set({unwanted.split()}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_a_buffer_that_the_step_replaces_is_put_back():
    def count(module, inputs):
        module.calls = module.calls + 1

    model = network()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(count)
    init_head(model, loader())
    assert model.calls == 0


def test_the_default_loss_upsamples_logits_to_the_masks():
    masks = torch.randint(3, (16, 4, 4))
    images = F.one_hot(masks).permute(0, 3, 1, 2) + 0.1 * torch.randn(16, 3, 4, 4)
    larger = masks.repeat_interleave(2, 1).repeat_interleave(3, 2)
    assert init_head(nn.Conv2d(3, 3, 1), [(images, larger)]).scores["miou"] > 0.95


def test_multi_label_targets_may_be_ignored_but_not_out_of_range():
    targets = (X[:, :3] > 0).float()
    assert init_head(nn.Linear(FEATURES, 3), [(X, targets), (X, targets.where(X[:, 3:6] > 0, -100))]).rows > 120
    with pytest.raises(HeadInitError, match="not 0 or 1"):
        init_head(nn.Linear(FEATURES, 3), [(X, targets), (X, 2 * targets)])


def test_a_stream_is_cut_at_max_samples_within_a_batch():
    init_head(head := nn.Linear(FEATURES, CLASSES), iter(loader()), max_samples=40, **EXACT)
    assert_exact_head(nn.Identity(), head, X[:40], Y[:40])


def test_ignore_index_holds_although_the_loss_counts_that_class():
    init_head(head := nn.Linear(FEATURES, CLASSES), loader(), loss=F.cross_entropy, ignore_index=3, **EXACT)
    assert (head(X).argmax(1) != 3).all()


def test_a_name_that_lacks_its_start_is_completed():
    with pytest.raises(HeadInitError, match=r'Try head="a_long_name_for_a_network\.fc"'):
        init_head(nn.ModuleDict({"a_long_name_for_a_network": nn.ModuleDict({"fc": network()})}), loader(), head="fc")


def test_a_single_logit_as_the_reference_gives_its_length():
    reference, head = nn.Linear(FEATURES, 1), nn.Linear(FEATURES, 1)
    init_head(head, loader(*blobs(classes=2)), calibration="pretrained", reference=reference)
    torch.testing.assert_close(head.weight.norm(), reference.weight.norm())
