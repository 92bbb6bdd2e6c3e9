import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw

from rgc_lightning.detection import DetectionDataModule
from tests.photos import rows
from tests.scenes import coco, coco_folder, save, scene, scenes, voc

BOX = [("red", (12, 8, 48, 24))]


def red_extent(image):
    down, across = (image[0] - image[1] > 0.3).nonzero().T
    return [int(across.min()), int(down.min()), int(across.max()) + 1, int(down.max()) + 1]


def training_set(**settings):
    return DetectionDataModule("data", **{"image_size": 48, "val_fraction": 0, **settings}).dataset("train")


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_boxes_follow_their_pixels_through_resizing_and_flips(cache_gb):
    scene("data/a.png", BOX)
    save("data/boxes.json", coco({"a.png": BOX}))
    dataset, seen = training_set(cache_gb=cache_gb), set()
    for image, target in (dataset[0] for _ in range(8)):
        assert image.shape == (3, 32, 48)
        assert target["boxes"].tolist() == [red_extent(image)]
        seen.add(tuple((target["boxes"][0] * target["scale"]).tolist()))
    assert seen == {(12, 8, 48, 24), (48, 8, 84, 24)}


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_the_stored_pixels_or_on_the_upright_photo_land_alike(orientation, suffix):
    scene("stored.png", BOX)
    exif, name = Image.Exif(), f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    save("data/a.xml", voc(name, BOX))
    Image.open("stored.png").save(f"data/{name}", exif=exif)
    image, target = training_set(flip=False)[0]
    assert image.shape == (3, 48, 32)
    assert target["boxes"][0].tolist() == pytest.approx(red_extent(image), abs=1)
    save("data/a.xml", voc(name, [("red", (target["boxes"][0] * target["scale"]).tolist())], size=(64, 96)))
    torch.testing.assert_close(training_set(flip=False)[0][1]["boxes"], target["boxes"])


def test_an_image_resized_since_keeps_its_boxes_and_one_of_another_shape_is_left_out():
    scene("data/a.png", [], size=(50, 50))
    scene("data/b.png", BOX)
    save("data/boxes.json", coco({name: [("red", (24, 16, 96, 48))] for name in ("a.png", "b.png")}, size=(192, 128)))
    dataset = training_set(flip=False)
    ((image, target),) = (dataset[index] for index in range(len(dataset)))
    assert target["boxes"].tolist() == [red_extent(image)]
    assert dataset.unreadable == {"a.png": "it is 50 x 50, but was annotated as 192 x 128"}


def test_faulty_boxes_and_missing_files_are_listed_by_name(capsys):
    corners = [(0, 0, 97, 64), (90, 10, 120, 20), (5, 5, 5, 9), (100, 0, 110, 9), (0, 0, float("nan"), 5)]
    scene("data/a.png", [])
    save("data/boxes.json", coco({"a.png": [("=x", each) for each in corners], "gone.png": BOX}))
    data = DetectionDataModule("data", image_size=96, val_fraction=0, flip=False)
    data.write_split(Path())
    assert data.dataset("train")[0][1]["boxes"].tolist() == [[0, 0, 96, 64], [90, 10, 96, 20]]
    problems = [(row["path"], row["label"], row["problem"].split(",")[0]) for row in rows("faulty_boxes.csv")]
    causes = ["reaches outside the image", "is empty", "lies outside the image", "is not finite"]
    assert problems == [("a.png", "'=x", cause) for cause in causes]
    printed = capsys.readouterr().out
    assert "In a.png, the '=x' from (5, 5) to (5, 9) is empty" in printed
    assert "Left out gone.png: No such file" in printed
    assert "no training box: 'red'" in printed


def test_crowds_and_difficult_objects_are_marked_for_scoring_and_not_trained_on(capsys):
    for split in ("train", "val"):
        scene(f"data/{split}/a.png", BOX)
        save(f"data/{split}/a.xml", voc("a.png", BOX * 2).replace("<bndbox>", "<difficult>1</difficult><bndbox>", 1))
        content = coco({"a.png": BOX * 2})
        content["annotations"][0]["iscrowd"] = 1
        save(f"data/{split}/boxes.json", content)
    for format in ("coco", "voc"):
        data = DetectionDataModule("data", format, 32)
        assert [data.dataset(split)[0][1]["iscrowd"].tolist() for split in ("train", "val")] == [[0], [1, 0]]
        assert "which are not trained on: 1 (1 of 'red')" in capsys.readouterr().out


def test_a_copy_of_a_training_image_in_validation_is_said(capsys):
    save("data/train.json", coco(scenes("data/train", 3)))
    save("data/val.json", coco({"copy.png": BOX}))
    shutil.copy("data/train/1.png", "data/copy.png")
    DetectionDataModule("data", image_size=32).prepare_data()
    assert "trained on 1 of these files" in capsys.readouterr().out


def test_a_moved_box_changes_the_fingerprint_and_no_box_at_all_is_refused():
    before = DetectionDataModule(coco_folder(count=3)).fingerprint()
    text = Path("data/boxes.json").read_text()
    save("data/boxes.json", text.replace("30, 30]", "30, 29]"))
    assert DetectionDataModule("data").fingerprint() != before
    save("data/boxes.json", text.replace("30, 30]", "30, 0]"))
    with pytest.raises(ValueError, match="no usable box"):
        DetectionDataModule("data", image_size=32).prepare_data()


@pytest.mark.parametrize("orientation", [2, 3, 4])
def test_an_image_whose_shape_cannot_tell_follows_one_that_can(orientation, capsys):
    scene("stored.png", BOX)
    for name, tag in (("a", orientation), ("b", 6)):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = tag
        save(f"data/{name}.xml", voc(f"{name}.png", BOX))
        Image.open("stored.png").save(f"data/{name}.png", exif=exif)
    image, target = training_set(flip=False)[0]
    assert target["boxes"][0].tolist() == pytest.approx(red_extent(image), abs=1)
    assert "taken to be on the stored pixels, like others here: 'a.png'" in capsys.readouterr().out


def test_yolo_boxes_are_shares_of_the_upright_image():
    scene("upright.png", BOX)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    save("data/a.txt", f"0 {30 / 96} 0.25 {36 / 96} 0.25")
    Image.open("upright.png").rotate(180).save("data/a.png", exif=exif)
    image, target = training_set(flip=False)[0]
    assert target["boxes"].tolist() == [red_extent(image)]


def test_boxes_too_small_to_see_bring_the_advice_to_raise_the_size(capsys):
    scene("data/a.png", [], size=(960, 640))
    save("data/boxes.json", coco({"a.png": [("red", (50, 50, 70, 70))]}, size=(960, 640)))
    with pytest.raises(ValueError, match=r"Raise --data\.image_size to 384"):
        DetectionDataModule("data", image_size=48).prepare_data()
    for size, is_advised in ((192, True), (384, False)):
        capsys.readouterr()
        DetectionDataModule("data", image_size=size).prepare_data()
        assert ("Raise --data.image_size" in capsys.readouterr().out) == is_advised


@pytest.mark.parametrize("is_named_by_direction", [True, False])
def test_arrows_are_mirrored_unless_their_direction_is_their_class(is_named_by_direction):
    drawn = {}
    for number in range(24):
        image, start = Image.new("RGB", (96, 64), "white"), 4 + 2 * number
        base, tip = (start, start + 30)[:: 1 if number % 2 else -1]
        ImageDraw.Draw(image).polygon([(base, 10), (base, 40), (tip, 25)], "black")
        save(f"data/{number}.png", "")
        image.save(f"data/{number}.png")
        drawn[f"{number}.png"] = [
            ("ab"[number % 2 if is_named_by_direction else number // 12], (start, 8, start + 31, 42))
        ]
    save("data/boxes.json", coco(drawn))
    assert training_set(image_size=96).flip != is_named_by_direction


def test_a_thermal_image_keeps_its_contrast():
    values = np.full((64, 96), 7000, np.uint16)
    values[8:24, 12:48] = 7400
    save("data/boxes.json", coco({"a.png": BOX}))
    Image.fromarray(values).save("data/a.png")
    image, _ = training_set(flip=False)[0]
    assert (image.min(), image.max()) == (0, 1)
