import struct

import pytest
import torch
from torch.testing import assert_close

from rgc_lightning.gated_softmax.data import PixelDataModule, read_amat


def test_amat_splits_keep_the_order_of_the_file(bars, bars_root):
    data = PixelDataModule(bars_root, "bars", batch_size=None)
    data.setup("fit")
    data.setup("test")
    assert_close(data.splits["train"], tuple(tensor[:80] for tensor in bars))
    assert_close(list(data.val_dataloader()), [tuple(tensor[80:96] for tensor in bars)])
    assert_close(list(data.test_dataloader()), [tuple(tensor[96:] for tensor in bars)])


def test_mnist_is_flattened_and_scaled(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 6, 28, 28) + b"\xff" * 6 * 784)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 6) + bytes(range(6)))
    data = PixelDataModule(tmp_path)
    data.prepare_data()
    data.setup("validate")
    assert_close(list(data.val_dataloader()), [(torch.ones(1, 784), torch.tensor([5]))])


@pytest.mark.parametrize("line", ["0 1 0.5", "0 1 -1", "nan 1 0"])
def test_bad_amat_lines_are_refused(line, tmp_path):
    path = tmp_path / "bad.amat"
    path.write_text(line)
    with pytest.raises(ValueError, match=r"bad\.amat to hold finite pixels and end with a label"):
        read_amat(path)


def test_missing_files_and_empty_splits_are_named(bars_root):
    with pytest.raises(FileNotFoundError, match=r"convex_train\.amat"):
        PixelDataModule(bars_root, "convex").setup("fit")
    with pytest.raises(ValueError, match="val_fraction"):
        PixelDataModule(bars_root, "bars", val_fraction=0).setup("fit")
