"""Weight-normalised and cosine heads."""

import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.nn.utils import parametrizations

from rgc_lightning import HeadInitError, init_head
from tests.toys import EXACT, Stepping, accuracy, assert_exact_head, blobs, start

X, Y = blobs(600, 32, distance=0.4)
X = X * torch.logspace(-0.5, 0.5, 32) + 1

pytestmark = pytest.mark.filterwarnings("error:Converting a tensor with requires_grad")


class Cosine(nn.Module):
    def __init__(self, scale=30, margin=0.0):
        super().__init__()
        self.kernel, self.scale, self.margin = nn.Parameter(torch.randn(32, 4)), scale, margin

    def forward(self, features, labels=None):
        angles = (F.normalize(features) @ F.normalize(self.kernel, dim=0)).acos()
        return self.scale * (angles if labels is None else angles + self.margin * F.one_hot(labels, 4)).cos()


class CosineLinear(nn.Linear):
    def forward(self, features):
        return F.linear(F.normalize(features), F.normalize(self.weight))


def with_unit_weights(layer):
    layer.parametrizations.weight.original0.requires_grad_(False).fill_(1)
    return layer


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("weight_norm", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_holds_the_closed_form(weight_norm):
    init_head(head := weight_norm(nn.Linear(32, 4)), [(X, Y)], **EXACT)
    head(X)  # the older form computes its weight in a forward hook
    assert_exact_head(nn.Identity(), head, X, Y)
    assert init_head(head, [(X, Y)]).status == "kept"


@pytest.mark.parametrize(
    ("head", "logits"),
    [
        (Cosine, lambda fc, x, y: fc(x)),
        (lambda: Cosine(margin=0.2), lambda fc, x, y: fc(x, y)),
        (lambda: CosineLinear(32, 4), lambda fc, x, y: fc(x) / 0.05),
        (
            lambda: with_unit_weights(parametrizations.weight_norm(nn.Linear(32, 4, False))),
            lambda fc, x, y: 20 * fc(F.normalize(x)),
        ),
    ],
)
def test_a_cosine_head_is_as_good_as_lda_on_unit_features(head, logits):
    module = Stepping(lambda m, x, y: F.cross_entropy(logits(m.fc, x, y), y), fc=head())
    report = start(module, X, Y)
    oracle = LinearDiscriminantAnalysis().fit(F.normalize(X), Y)
    assert accuracy(module.fc, X, Y) > oracle.score(F.normalize(X), Y) - 0.04
    assert accuracy(module.fc, X, Y) == pytest.approx(report.held_out_accuracy, abs=0.06)
    assert F.cross_entropy(logits(module.fc, X, None), Y) < 0.7
    assert start(module, X, Y).status == "kept"


def test_a_cosine_head_under_another_loss_is_refused_by_name():
    with pytest.raises(HeadInitError, match="fixed length"):
        init_head(Cosine(), [(X, X[:, :4] + 3)])


def test_a_linear_subclass_after_a_layer_norm_is_not_taken_for_a_cosine_head():
    head = timm.layers.Linear(64, 3)
    torch.nn.init.zeros_(head.bias)
    head.weight.data = F.normalize(head.weight.data) * torch.tensor([[0.1], [0.101], [0.099]])
    model, labels = torch.nn.Sequential(torch.nn.LayerNorm(64, elementwise_affine=False), head), torch.arange(60) % 3
    features = torch.randn(60, 64) + torch.randn(3, 64)[labels]
    assert init_head(model, [(features, labels)], overwrite=True).status == "solved"
    assert model(features).argmax(1).tolist() == labels.tolist()
