"""From a file to 8-bit RGB, and what is chosen to suit the training images."""

import io
import subprocess
import sys
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw

from rgc_lightning.finetune import ImageDataModule
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.photo import read_photo
from tests.photos import photos, picture

GREY = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (32, 1))
COLOUR = np.asarray(picture(0, (48, 32)))
DEEP = COLOUR.astype(np.uint16) * 257


def shown(path, **decoding):
    return np.asarray(read_photo(path, None, Decoding(**decoding)).image).astype(int)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("cmyk.JPG", Image.fromarray(GREY).convert("CMYK")),
        ("cmyk.tiff", Image.fromarray(GREY).convert("CMYK")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.tiff", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("widened.tiff", Image.fromarray(GREY.astype(np.int32))),
        ("float.tiff", Image.fromarray(GREY.astype(np.float32) / 255)),
        ("photo.webp", Image.fromarray(GREY).convert("RGB")),
        ("photo.heic", Image.fromarray(GREY).convert("RGB")),
    ],
)
def test_formats_decode_to_the_same_picture(name, image):
    writer = pillow_heif.from_pillow(image) if name.endswith("heic") else image
    writer.save(name, **{} if name.endswith("tiff") else {"quality": 95})
    assert np.abs(shown(name) - GREY[..., None]).mean() < 2


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (np.dstack([COLOUR, COLOUR[..., 0] // 8]), {"photometric": "rgb"}),  # near-infrared, tagged as alpha
        (np.dstack([DEEP, DEEP[..., 0] // 8]), {"photometric": "rgb", "compression": "lzw"}),
        (np.dstack([DEEP, DEEP]), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.dstack([DEEP, DEEP]), {}),
        (np.moveaxis(DEEP, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.moveaxis(COLOUR, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (COLOUR.astype(">f4") / 255, {"photometric": "rgb", "tile": (16, 16)}),
        (np.rot90(DEEP), {"photometric": "rgb", "extratags": [(274, "H", 1, 6)]}),
    ],
)
def test_a_tiff_shows_its_first_three_bands(array, options):
    tifffile.imwrite("a.tif", array, **options)
    assert np.array_equal(shown("a.tif"), COLOUR)


@pytest.mark.parametrize("name", ["phone.jpg", "scan.tif", "deep.tif", "deep.png"])
def test_a_turned_image_is_upright(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY.astype(np.uint16) * 257 if "deep" in name else GREY)).save(name, exif=exif)
    assert np.abs(shown(name) - GREY[..., None]).mean() < 2
    assert read_photo(name, None, Decoding())[1:3] == ((48, 32), 6)


def test_a_tiff_whose_zero_is_white():
    tifffile.imwrite("a.tif", 65_535 - GREY.astype(np.uint16) * 257, photometric="miniswhite")
    assert np.array_equal(shown("a.tif")[..., 0], GREY)


@pytest.mark.parametrize("bands", [COLOUR, DEEP])
def test_a_fourth_band_of_a_png_is_not_alpha(bands):
    Path("a.png").write_bytes(imagecodecs.png_encode(np.dstack([bands, bands[..., 0] // 8])))
    assert np.array_equal(shown("a.png"), COLOUR)


def test_pixels_with_no_data_do_not_count_in_the_range():
    heights = GREY.astype(np.float32) + 100
    heights[:4], heights[-4:] = -9999, np.nan
    tifffile.imwrite("a.tif", heights, extratags=[(42113, "s", 0, "-9999")])
    assert np.array_equal(shown("a.tif")[4:-4, :, 0], GREY[4:-4])


def test_a_colour_png_keeps_its_low_bits():
    Path("a.png").write_bytes(imagecodecs.png_encode(COLOUR.astype(np.uint16) * 4))
    assert np.array_equal(shown("a.png", pixel_range=(0, 1020)), COLOUR)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(("shape", "background"), [(30, 255), (255, 0)])
def test_shapes_on_transparency_are_visible_and_hidden_pixels_are_not(name, shape, background):
    image = Image.new("RGBA", (8, 8), (255, 0, 0, 0))
    image.paste((shape, shape, shape, 255), (0, 0, 4, 8))
    image.save(name, lossless=True)
    assert (shown(name)[:, :4] == shape).all()
    assert (shown(name)[:, 4:] == background).all()


def test_the_largest_phone_photos_pass_pillows_limit():
    Image.new("L", (16, 16)).save(buffer := io.BytesIO(), "JPEG")
    header = b"\xff\xc0\x00\x0b\x08"
    content = buffer.getvalue().replace(header + b"\x00\x10\x00\x10", header + (14_000).to_bytes(2) * 2)
    limit = Image.MAX_IMAGE_PIXELS
    with warnings.catch_warnings(action="error"):
        assert read_photo("a.jpg", 16, Decoding(), content).size == (14_000, 14_000)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_importing_the_decoder_changes_nothing_in_pillow_or_warnings():
    code = """if True:
        import warnings, timm, lightning
        from PIL import Image
        state = lambda: (Image.MAX_IMAGE_PIXELS, "HEIF" in Image.OPEN, list(warnings.filters))
        before = state()
        import rgc_lightning.images.datamodule
        assert state() == before
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def deep_photos(values_of, count=6, suffix="tif"):
    for number in range(count):
        path = Path("data", "ab"[number % 2], f"{number:03}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values_of(number, np.asarray(picture(number, (16, 16)).convert("L")) / 255)).save(path)
    return ImageDataModule("data", 16, val_fraction=0, augment=False, squash=True)


@pytest.mark.parametrize(("low", "span", "dtype"), [(0, 4095, "u2"), (7000, 900, "u2"), (-15, 50, "f4")])
def test_deep_images_fill_the_range_by_one_scale(low, span, dtype):
    data = deep_photos(lambda number, levels: (low + span * levels / (1 + number % 2)).astype(dtype))
    pixels = data.dataset("train")._host_pixels(list(range(6))).flatten(1)
    assert (pixels.min(), pixels.max()) == (0, 255)
    assert pixels[3:].max() < 128  # the dim class stays dim
    assert len(pixels.unique()) > 200


def test_hot_pixels_and_one_saturated_frame_do_not_set_the_range():
    def values_of(number, levels):
        values = (4095 * levels).astype("u2") if number else np.full((16, 16), 65_535, "u2")
        values[3, 5] = 65_535
        return values

    assert 3000 < deep_photos(values_of, 12).decoding.pixel_range[1] < 4096


def test_the_range_covers_a_bright_image_that_the_first_look_missed(reads):
    data = deep_photos(lambda number, levels: (levels * (2000 if number == 2 else 1000)).astype("u2"), 140)
    assert data.decoding.pixel_range[1] > 1400
    assert ImageDataModule("data", pixel_range=[0, 4095]).decoding.pixel_range == (0, 4095)


def test_a_deep_set_is_not_decoded_twice(reads):
    deep_photos(lambda number, levels: (4095 * levels).astype("u2"), 200).prepare_data()
    assert reads.total() <= 200 + 64


def test_strips_are_seen_whole_in_training_and_evaluation():
    for number in range(10):
        strip = Image.new("RGB", (192, 48))
        strip.paste(picture(number, (168, 48)).point(lambda level: level // 3), (12, 0))
        ImageDraw.Draw(strip).rectangle((0, 0, 11, 47), "white")
        ImageDraw.Draw(strip).rectangle((180, 0, 191, 47), "white")
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        strip.save(f"data/{'ab'[number % 2]}/{number}.png")
    for squash in ("auto", False):
        data = ImageDataModule("data", 32, squash=squash)
        images = torch.cat([next(iter(loader))[0] for loader in (data.train_dataloader(), data.val_dataloader())])
        assert (images[..., [0, -1]].amin((1, 2, 3)) > 1.5).all() == (squash == "auto")
    assert not ImageDataModule(photos("ordinary"), 32).decoding.squash


@pytest.mark.parametrize(("labels", "is_mirrored"), [("direction", False), ("colour", True), ("angle", False)])
def test_images_are_mirrored_unless_that_changes_their_labels(labels, is_mirrored, capsys):
    random, lines = np.random.default_rng(0), ["path,label"]
    for number in range(80):
        image, tilt, colour = Image.new("RGB", (48, 48), "white"), random.uniform(4, 20), ["red", "blue"][number // 40]
        tilt, shift = tilt * (1 if number % 2 else -1), random.integers(-4, 5)
        ImageDraw.Draw(image).line([(24 + shift - tilt, 44), (24 + shift + tilt, 4)], colour, 4)
        image.save(f"{number}.png")
        label = {"direction": number % 2, "colour": colour, "angle": tilt}[labels]
        lines.append(f"{number}.png,{label}")
    Path("labels.csv").write_text("\n".join(lines))
    assert ImageDataModule("labels.csv", 32).dataset("train").flip == is_mirrored
    assert ("not mirrored" in capsys.readouterr().out) != is_mirrored
    assert ImageDataModule("labels.csv", 32, flip=True).dataset("train").flip
