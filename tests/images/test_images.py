"""Decoding, the cache and augmentation."""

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
GREY = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (32, 1))


def shown(path):
    return np.asarray(decode.open_image(Path(path), 1000)).astype(int)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("cmyk.JPG", Image.fromarray(GREY).convert("CMYK")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.tiff", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("float.tiff", Image.fromarray(GREY.astype(np.float32) / 255)),
        ("photo.webp", Image.fromarray(GREY).convert("RGB")),
        ("photo.heic", Image.fromarray(GREY).convert("RGB")),
    ],
)
def test_formats_decode_to_the_same_picture(name, image):
    image.save(name, quality=95) if not name.endswith("tiff") else image.save(name)
    assert np.abs(shown(name) - GREY[..., None]).mean() < 2


def test_a_phone_photo_is_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREY).transpose(Image.Transpose.ROTATE_90).save("phone.jpg", exif=exif)
    assert np.abs(shown("phone.jpg") - GREY[..., None]).mean() < 2


def test_hidden_pixels_stay_hidden():
    Image.new("RGBA", (8, 8), (255, 0, 0, 0)).save("clear.png")
    Image.new("P", (8, 8)).save("clear.gif", transparency=0)
    assert (shown("clear.png") == 255).all()
    assert (shown("clear.gif") == 255).all()


def test_the_evaluation_view_is_timms_transform():
    preprocessing, path = Preprocessing(24, 0.9, mean=(0.5, 0.4, 0.3)), photo("a.png")
    pixels = torch.from_numpy(decode.View(preprocessing).decode(path).pixels)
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


def test_each_file_is_decoded_once_and_a_changed_one_again(monkeypatch):
    paths, opened = [photo("a.bmp"), photo("b.bmp")], []
    monkeypatch.setattr(Image, "open", lambda path, real=Image.open: opened.append(path) or real(path))
    first = cache.scan(paths, VIEW, Path("cache"), 10**6).pixels
    assert (cache.scan(paths, VIEW, Path("cache"), 10**6).pixels == first).all()
    assert len(opened) == 2
    before = paths[0].stat()
    photo(paths[0], (255, 0, 0))
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert paths[0].stat().st_size == before.st_size
    assert cache.scan(paths, VIEW, Path("cache"), 10**6).pixels[0, ..., 0].mean() > 200


def test_the_cache_stays_under_its_limit():
    for number in range(5):
        assert cache.scan([photo(f"{number}.png")], VIEW, Path("cache"), 2000).pixels is not None
        assert sum(path.stat().st_size for path in Path("cache").glob("*.pixels")) <= 2000


def test_splits_that_only_fit_apart_do_not_evict_each_other():
    root, files = photos("data"), []
    for _ in range(2):
        data = ImageDataModule(root, 16, cache_gb=28e-6)
        files.append([data.dataset(split).cache_file.stat().st_ino for split in ("train", "val")])
    assert files[0] == files[1]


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
