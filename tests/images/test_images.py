"""The views, the cache and augmentation."""

import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from rgc_lightning.finetune import ImageDataModule
from rgc_lightning.images import cache, decode
from rgc_lightning.images.augment import apply_crops, draw_crops
from rgc_lightning.images.preprocessing import Preprocessing
from tests.photos import photo, photos

VIEW = decode.View(Preprocessing(size=16))


def scan(paths, limit=10**6, view=VIEW):
    return cache.scan(Path(), list(map(str, paths)), view, Path("cache"), limit)


def test_the_evaluation_view_is_timms_transform():
    preprocessing, path = Preprocessing(24, 0.9, mean=(0.5, 0.4, 0.3)), photo("a.png")
    pixels = torch.tensor(decode.View(preprocessing).decode(path).pixels)
    expected = timm.data.create_transform(**preprocessing.for_timm())(Image.open(path))
    torch.testing.assert_close(preprocessing.normalise(pixels.permute(2, 0, 1)[None])[0], expected)


def test_bad_files_are_listed_with_their_reasons_and_never_replaced(capsys):
    root = photos("data", each=2)
    whole = photo("whole.jpg", size=(200, 200)).read_bytes()
    (root / "red/cut.jpg").write_bytes(whole[: len(whole) // 2])
    (root / "red/empty.jpg").touch()
    (root / "red/page.jpg").write_text("<html>")
    (root / "red/huge.pbm").write_bytes(b"P4\n20000 20000\n")
    Image.new("L", (1, 5000)).save(root / "red/strip.png")
    dataset = ImageDataModule(root, 16, val_fraction=0).dataset("train")
    assert len(dataset) == 6
    printed = capsys.readouterr().out
    for name, reason in {
        "cut": "truncated",
        "empty": "empty",
        "page": "not an image",
        "huge": "limit",
        "strip": "limit",
    }.items():
        assert any(f"red/{name}." in line and reason in line.split(":", 1)[1] for line in printed.splitlines())


def test_each_file_is_read_once_and_only_a_changed_or_new_one_again(reads):
    paths = [photo("a.bmp"), photo("b.bmp", seed=1)]
    first = scan(paths).pixels[[0, 1]]
    assert (scan(paths[::-1]).pixels[[1, 0]] == first).all()
    before = paths[0].stat()
    photo(paths[0], (255, 0, 0))
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert paths[0].stat().st_size == before.st_size
    later = scan([*paths, photo("c.bmp", (0, 0, 255))]).pixels[[0, 1, 2]]
    assert reads == {"a.bmp": 2, "b.bmp": 1, "c.bmp": 1}
    assert later[0, ..., 0].mean() > 200 < later[2, ..., 2].mean()
    assert (later[1] == first[1]).all()


def test_the_cache_stays_under_its_limit():
    for number in range(5):
        assert scan([photo(f"{number}.png")], 2500).pixels is not None
        assert sum(path.stat().st_size for path in Path("cache").iterdir()) <= 2500


def test_changed_files_take_the_room_of_their_old_pixels():
    paths = [photo(f"{number}.png", seed=number) for number in range(4)]
    scan(paths, 5000)
    for path in paths[1:]:
        photo(path, (0, 0, 0))
    assert scan(paths, 5000).pixels is not None


def test_a_damaged_cache_is_decoded_again():
    paths = [photo("a.png"), photo("b.png", seed=1)]
    expected = scan(paths).pixels[[0, 1]]
    for suffix in ("pixels", "info"):
        for path in Path("cache").glob(f"*.{suffix}"):
            os.truncate(path, 100)
        assert (scan(paths).pixels[[0, 1]] == expected).all()


def test_splits_that_only_fit_apart_do_not_evict_each_other(reads):
    root, cached = photos("data"), []
    for _ in range(2):
        data = ImageDataModule(root, 16, cache_gb=36e-6, flip=False)
        cached.append([data.dataset(split).is_cached for split in ("train", "val")])
    assert cached == [[True, False]] * 2
    assert set(reads.values()) == {1}


def test_a_set_too_large_for_the_cache_streams_the_same_batches():
    root, batches = photos("data"), []
    for limit in (0, 1):
        torch.manual_seed(0)
        batches.append(list(ImageDataModule(root, 16, 8, cache_gb=limit).train_dataloader()))
        assert any(path.stat().st_size for path in cache.default_folder().glob("*.pixels")) == bool(limit)
    torch.testing.assert_close(*batches, rtol=0, atol=0)


@pytest.mark.parametrize("aspect", [0.5, 1.0, 1.5])
def test_each_image_gets_its_own_crop_inside_the_picture_and_little_stretched(aspect):
    crops = draw_crops(torch.full((500,), aspect), 0.3, flip=True)
    sides = crops.diagonal(dim1=1, dim2=2)
    assert len(crops.unique(dim=0)) == 500
    assert (sides.abs() + crops[:, :, 2].abs() <= 1 + 1e-6).all()
    assert ((aspect * sides[:, 0] / sides[:, 1]).abs().log().abs() <= np.log(4 / 3) + 1e-6).all()
    assert sides.prod(1).abs().min() >= 0.3 - 1e-6
    assert 200 < (sides[:, 0] < 0).sum() < 300
    assert (draw_crops(torch.ones(50), 0.3, flip=False)[:, 0, 0] > 0).all()


def test_cropping_matches_torchs_affine_resampling_even_under_autocast():
    images, crops = torch.randint(256, (6, 3, 20, 20), dtype=torch.uint8), draw_crops(torch.ones(6), 0.3, flip=True)
    grid = F.affine_grid(crops, (6, 3, 16, 16), align_corners=False)
    expected = F.grid_sample(images.float(), grid, "bicubic", padding_mode="reflection", align_corners=False)
    with torch.autocast("cpu"):
        torch.testing.assert_close(apply_crops(images, crops, 16), expected, atol=0.01, rtol=0)
