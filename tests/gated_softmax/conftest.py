import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def bars():
    """120 noisy 6x6 images of one horizontal (0) or vertical (1) bar, which no linear classifier separates."""
    labels = torch.arange(120) % 2
    horizontal = torch.eye(6)[torch.randint(6, (120,))][..., None].expand(-1, 6, 6)
    images = torch.where(labels[:, None, None] == 0, horizontal, horizontal.mT)
    return (0.9 * images + 0.1 * torch.rand(120, 6, 6)).flatten(1), labels


@pytest.fixture
def bars_root(bars, tmp_path):
    """A folder with the bars as .amat files."""
    table = np.column_stack(bars)
    np.savetxt(tmp_path / "bars_train.amat", table[:96])
    np.savetxt(tmp_path / "bars_test.amat", table[96:])
    return tmp_path
