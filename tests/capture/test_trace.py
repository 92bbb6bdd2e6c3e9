"""A step's loss at other outputs of its head, against the same loss called directly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rgc_lightning.capture.trace import Step, Trace
from tests.toys import EXACT, Stepping, assert_exact_head, blobs, start

X, Y = blobs()


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return torch.from_numpy(logits.detach().numpy() * 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def accumulated(logits, labels):
    total = torch.zeros(())
    for row, label in zip(logits, labels, strict=True):
        total += F.cross_entropy(row, label)
    return total


def written_in_place(logits, labels):
    padded = torch.zeros(len(logits), 6)
    padded[:, :4] = logits.mul_(2)
    return F.cross_entropy(F.leaky_relu(padded, inplace=True), labels)


def through_a_view(logits, labels):
    logits[:, 0].mul_(3)
    return F.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    ("loss", "is_replayed"),
    [
        (F.cross_entropy, True),
        (accumulated, True),
        (written_in_place, True),
        (lambda logits, labels: sum(part.max(1).values.sum() for part in logits.chunk(2)), True),
        (through_a_view, False),
        (lambda logits, labels: F.cross_entropy(Opaque.apply(logits), labels), False),
        (lambda logits, labels: F.cross_entropy(logits, labels) + Opaque.apply(logits).square().mean(), False),
    ],
)
def test_the_loss_and_its_gradient_at_other_outputs(loss, is_replayed):
    head, runs, key = nn.Linear(8, 4), [], ("fc", 0)
    step = Step(tuple, lambda batch, index: runs.append(index) or loss(head(batch[0]), batch[1]))
    trace = Trace(step, (X, Y), 0, {"fc": head}, mute_dropout=False, repeatable=True)
    trace.prefer_replay([key])
    other = torch.randn(120, 4, requires_grad=True)
    expected = loss(other.clone(), Y)
    torch.testing.assert_close(trace.loss_at({key: other}), expected)
    torch.testing.assert_close(trace.gradient(key, {key: other}), 64 * torch.autograd.grad(expected, other)[0])
    assert (len(runs) == 1) == is_replayed


def test_a_loss_that_cannot_be_replayed_sees_the_same_random_draws_each_time():
    def step(module, inputs, labels):
        order = torch.randperm(len(labels))
        return F.cross_entropy(Opaque.apply(module.fc(inputs[order])), labels[order])

    start(module := Stepping(step, fc=nn.Linear(8, 4)), X, Y, **EXACT)
    assert_exact_head(nn.Identity(), module.fc, X, Y)


def test_the_gradient_of_a_mean_over_many_logits_survives_float16():
    head, labels = nn.Linear(2, 16_384).half(), torch.arange(256) % 7
    step = Step(tuple, lambda batch, index: head(batch[0]).softmax(1).float().gather(1, labels[:, None]).mean() / -16)
    trace, key = Trace(step, (torch.zeros(256, 2).half(),), 0, {"fc": head}, mute_dropout=False), ("fc", 0)
    assert torch.equal(trace.gradient(key, {key: torch.zeros(256, 16_384).half()}).argmin(1), labels)


def test_the_backbone_runs_once_for_each_batch_and_twice_to_verify():
    module, runs = Stepping(lambda m, x, y: F.l1_loss(m.fc(m.body(x)), y), body=nn.Tanh(), fc=nn.Linear(8, 2)), []
    module.body.register_forward_hook(lambda *call: runs.append(1))
    start(module, X, X[:, :2])
    assert len(runs) == 3 + 2 + 1  # and training's own step
