import pytest
import torch
from torch.testing import assert_close

from rgc_lightning import GatedSoftmax
from rgc_lightning.gated_softmax.factorize import factorize
from rgc_lightning.gated_softmax.rbm import pretrain_rbms


@pytest.mark.parametrize(("factors", "center", "persistent"), [(None, 0.0, True), (None, 0.2, False), (14, 0.2, True)])
def test_the_rbms_alone_classify_unseen_rows(bars, factors, center, persistent):
    pixels, labels = bars
    layer = GatedSoftmax(36, 2, hidden=10, factors=factors)
    pretrain_rbms(
        layer, pixels[:96], labels[:96], steps=200, lr=0.05, weight_decay=0.1, persistent=persistent, center=center
    )
    assert torch.equal(layer(pixels[96:] - center).argmax(dim=1), labels[96:])


def test_factorize_recovers_a_tensor_of_low_rank():
    gates = torch.einsum("cf,kf,fd->ckd", torch.randn(4, 3), torch.randn(6, 3), torch.randn(3, 9))
    fitted = torch.einsum("cf,kf,fd->ckd", *factorize(gates, torch.randn(4, 5), torch.randn(6, 5)))
    assert_close(fitted, gates, atol=0.02 * gates.abs().max().item(), rtol=0)


def test_unsuitable_data_is_refused(bars):
    pixels, labels = bars
    with pytest.raises(ValueError, match="between 0 and 1"):
        pretrain_rbms(GatedSoftmax(36, 2), 255 * pixels, labels, steps=1)
    with pytest.raises(ValueError, match=r"none of \[2\]"):
        pretrain_rbms(GatedSoftmax(36, 3), pixels, labels, steps=1)
