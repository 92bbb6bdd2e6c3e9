"""Splits that do not leak."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rgc_lightning.finetune import ImageDataModule
from rgc_lightning.images import copies
from tests.photos import fit, picture, rows, run

EDITS = {
    "exact.png": lambda image: image,
    "recompressed.jpg": lambda image: image,
    "resized.jpg": lambda image: image.resize((60, 40)),
}


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def originals(folder="data", numbers=range(20)):
    for number in numbers:
        save(picture(number), f"{folder}/{'ab'[number % 2]}/{number}_.png")


def sides(data):
    """Return the photos in training and in validation."""
    return [{Path(each.path).name.split("_")[0] for each in data.dataset(split).samples} for split in ("train", "val")]


@pytest.mark.parametrize("name", [*EDITS, "jpg.rf.0af3.jpg"])
def test_copies_stay_on_one_side_and_share_a_group(name):
    for number in range(20):
        edit, first = EDITS.get(name), "_.png" if name in EDITS else "_jpg.rf.77.jpg"
        save(picture(number), f"data/{'ab'[number % 2]}/{number}{first}")
        save(edit(picture(number)) if edit else picture(number).rotate(90), f"data/{'ab'[number % 2]}/{number}_{name}")
    data = ImageDataModule("data", 16)
    train, val = sides(data)
    assert (len(train), len(val), train & val) == (16, 4, set())
    dataset = data.dataset("train")
    assert dataset.groups.bincount().tolist() == [2] * 16
    assert len(dataset.digests.unique()) == (16 if name == "exact.png" else 32)
    assert set.intersection(*sides(ImageDataModule("data", 16, group_copies=False)))


def test_stated_groups_and_copies_are_joined():
    for number, seed in enumerate([0, 1, 1, 2]):
        save(picture(seed), f"{number}.png")
    Path("labels.csv").write_text("path,label,patient_id\n0.png,a,x\n1.png,a,x\n2.png,b,y\n3.png,b,z")
    assert ImageDataModule("labels.csv", 16, val_fraction=0).dataset("train").groups.tolist() == [0, 0, 0, 1]


def test_the_search_for_copies_reads_no_file_again(reads):
    originals()
    data = ImageDataModule("data", 16)
    data.prepare_data()
    data.state_dict()
    assert (len(reads), set(reads.values())) == (20, {1})


def test_large_files_with_one_start_and_one_frame_are_different():
    for number in range(6):
        pixels = np.zeros((512, 512, 3), np.uint8)
        pixels[48:-48] = np.random.default_rng(number).integers(0, 255, (416, 512, 3))
        save(Image.fromarray(pixels), f"data/{'ab'[number % 2]}/{number}.tif")
    dataset = ImageDataModule("data", 16, val_fraction=0).dataset("train")
    assert len(dataset.digests.unique()) == len(dataset.groups.unique()) == 6


def test_frames_of_a_fixed_camera_are_not_one_photo():
    for number in range(40):
        frame = picture(0)
        frame.paste("black", (2 * number, number, 2 * number + 8, number + 8))
        save(frame, f"data/{'ab'[number % 2]}/{number}.png")
    assert 8 <= len(ImageDataModule("data", 16).dataset("val")) <= 10


def test_a_placeholder_with_many_copies_does_not_fill_the_validation_split():
    originals()
    for number in range(12):
        save(picture(0), f"data/a/0_{number}.png")
    assert all(len(ImageDataModule("data", 16, split_seed=seed).dataset("val")) == 6 for seed in range(8))


def test_classes_of_one_photo_each_are_still_validated_but_with_a_warning(capsys):
    for number in range(10):
        save(picture(number % 2), f"data/{'ab'[number % 2]}/{number}.png")
    assert len(ImageDataModule("data", 16).dataset("val")) == 2
    assert "trained on 2 of these files" in capsys.readouterr().out


def test_the_search_compares_few_pairs_and_finds_the_copies_among_many():
    random, count = np.random.default_rng(0), 5000
    pictures = random.integers(8, 248, (count, 16, 16))
    pictures[:1000] = pictures[0] + random.integers(-8, 9, (1000, 16, 16))  # look-alikes
    pictures[-500:] = pictures[1000:1500] + random.integers(-2, 3, (500, 16, 16))
    pictures = pictures.astype(np.uint8)
    assert len(copies._candidates(pictures)) < 10 * count
    ids = copies.find_copies(np.arange(count), pictures.reshape(count, -1).view("V256")[:, 0], np.ones((count, 2)))
    assert (ids[-500:] == ids[1000:1500]).all()
    assert len(np.unique(ids)) == count - 500


def test_copies_across_a_stated_split_are_counted_and_listed(capsys):
    for split, numbers in (("train", range(8)), ("val", range(8, 12)), ("test", range(12, 16))):
        originals(f"data/{split}", numbers)
    save(picture(0).resize((60, 40)), "data/val/a/small.jpg")
    save(picture(1), "data/test/b/again.jpg")
    folder = fit("data")
    assert rows(folder / "copies.csv") == [{"path": "val/a/small.jpg", "copy_of": "train/a/0_.png"}]
    assert "trained on 1 of these files" in capsys.readouterr().out
    assert rows(run("test", "--ckpt_path", folder) / "copies.csv") == [
        {"path": "test/b/again.jpg", "copy_of": "train/b/1_.png"}
    ]
    assert "test/b/again.jpg looks the same as train/b/1_.png" in capsys.readouterr().out


def test_a_saved_split_follows_the_contents_through_renaming_and_new_copies():
    originals()
    trained = ImageDataModule("data", 16)
    state, (train, val) = trained.state_dict(), sides(trained)
    shutil.move("data", "moved")
    for path in list(Path("moved").glob("*/*")):
        save(Image.open(path), path.with_name(f"{path.stem}new.jpg"))
        path.rename(path.with_name(f"{path.stem}renamed.png"))
    later = ImageDataModule("moved", 16, split_seed=1)
    later.load_state_dict(state)
    assert sides(later) == [train, val]
