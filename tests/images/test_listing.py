import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from rgc_lightning.finetune import ImageDataModule
from tests.photos import photo, photos, touch
from tests.scenes import coco, save, voc


def listed(root="data", **settings):
    return [tuple(sample) for sample in ImageDataModule(root, **settings).listing.samples]


def test_system_litter_is_ignored_and_other_files_are_said():
    touch("data/cat/a.JPG", "data/cat/more/b.webp", "data/cat/._a.jpg", "data/cat/Thumbs.db", "data/.DS_Store")
    touch("data/__MACOSX/cat/a.jpg", "data/.ipynb_checkpoints/a.jpg", "data/notes/readme.txt", "data/loose.png")
    Path("data/cat/loop").symlink_to(Path("data/cat").absolute())
    data = ImageDataModule("data")
    assert [sample.path for sample in data.listing.samples] == ["cat/a.JPG", "cat/more/b.webp"]
    assert data.class_names == ["cat"]
    assert data.listing.notes == ["Ignored, as not images in a class folder: 'notes/readme.txt', 'loose.png'."]


def test_splits_are_recognised_and_labels_matched_by_name(capsys):
    composed = unicodedata.normalize("NFC", "café")
    for path in (
        "Train/1",
        "Train/10",
        f"Train/{composed}",
        "Validation/10",
        f"Validation/{unicodedata.normalize('NFD', composed)}",
    ):
        photo(f"data/{path}/a.png")
    Path("data/Train/2").mkdir()
    data = ImageDataModule("data", 16)
    assert data.class_names == ["1", "2", "10", composed]
    assert data.dataset("train").targets.tolist() == [0, 2, 3]
    assert data.dataset("val").targets.tolist() == [2, 3]
    assert "no training image: '2'" in capsys.readouterr().out


def test_splits_may_have_longer_names_and_a_study_among_the_data_is_no_class():
    touch("data/seg_train/cat/a.png", "data/test_set/cat/a.png", "data/study/study.json", "data/study/curves.png")
    assert [sample[1:3] for sample in listed()] == [("cat", "train"), ("cat", "test")]


@pytest.mark.parametrize(("column", "values"), [("Set", ("Training", "valid")), ("is_valid", ("False", "True"))])
def test_a_csvs_own_split_is_kept(column, values):
    touch("a.png", "b.png")
    Path("labels.csv").write_text(f"path,labels,{column}\na.png,cat,{values[0]}\nb.png,cat,{values[1]}\nc.png,,test\n")
    assert [sample.split for sample in ImageDataModule("labels.csv").samples] == ["train", "val"]


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{split}/{label}",
        "seg_{split}/seg_{split}/{label}",
        "archive/pets/{split}/{label}",
        "train_and_test/{split}set/{label}",
        "{split}/images/{label}/more",
        "{label}/{split}",
    ],
)
def test_splits_and_classes_are_found_inside_other_folders(pattern):
    expected = {("cat", "train"), ("dog", "train"), ("dog", "test")}
    touch(*(f"data/{pattern.format(label=label, split=split)}/1.png" for label, split in expected))
    assert {sample[1:3] for sample in listed()} == expected


@pytest.mark.parametrize(
    ("photo_path", "mask_path"),
    [
        ("images/1.png", "masks/1.png"),
        ("1.png", "Lung Masks/7.png"),
        ("a (1).png", "a (1)_mask_2.png"),
        ("1_image.jpg", "1_seg.png"),
        ("img_1.png", "mask_1.png"),
    ],
)
def test_masks_are_left_out_and_said(photo_path, mask_path):
    touch(*(f"data/{label}/{path}" for label in "ab" for path in (photo_path, mask_path)))
    assert [sample[0] for sample in listed()] == [f"a/{photo_path}", f"b/{photo_path}"]
    assert ImageDataModule("data").listing.notes == [f"Ignored, as masks: 'a/{mask_path}', 'b/{mask_path}'."]


@pytest.mark.parametrize(("photos_in", "masks_in"), [("{}", "masks/{}"), ("{}", "{}_mask"), ("images/{}", "gt/{}")])
def test_a_folder_of_masks_beside_the_classes_is_told_from_a_class_by_its_pixels(photos_in, masks_in):
    for label in ("face", "mask"):
        photo(f"data/{photos_in.format(label)}/1.png")
        touch(mask := f"data/{masks_in.format(label)}/1.png")
        Image.new("1", (8, 8)).save(mask)
    assert [sample[:2] for sample in listed()] == [(f"{photos_in.format(n)}/1.png", n) for n in ("face", "mask")]


def test_an_evaluation_folder_is_the_split_that_is_still_free():
    touch("data/train/a/1.png", "data/eval/a/1.png")
    assert [sample[2] for sample in listed()] == ["val", "train"]
    touch("data/val/a/1.png")
    assert [sample[2] for sample in listed()] == ["test", "train", "val"]


def test_photos_of_masks_are_kept():
    paths = ["mask/1.png", "mask/mask_2.png", "men/with_mask/1.png", "men/plain/1.png", "no_mask/1.png"]
    touch(*(f"data/{path}" for path in paths))
    assert {sample[0] for sample in listed()} == set(paths)


def test_a_folder_of_copies_of_the_other_classes_is_refused():
    for path in list(photos("data").glob("*/*")):
        Path("data/all").mkdir(exist_ok=True)
        shutil.copy(path, "data/all")
    with pytest.raises(ValueError, match="of 'all' are copies of files in other classes"):
        ImageDataModule("data", 16).prepare_data()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("{}/1.xml", voc("1.png", [("car", (1, 2, 3, 4))])),
        ("{}/1.txt", "0 0.5 0.5 0.2 0.2"),
        ("boxes.json", coco({"day/1.png": [("car", (1, 2, 3, 4))]})),
    ],
)
def test_a_detection_set_is_refused_with_the_flag_to_add(name, content):
    for folder in ("day", "night"):
        touch(f"data/{folder}/1.png")
        save(f"data/{name.format(folder)}", content)
    with pytest.raises(ValueError, match="add --model ObjectDetector"):
        listed()
    assert len(listed(task="multiclass")) == 2


def test_class_folders_may_have_boxes_of_their_own_class():
    for label in ("cat", "dog"):
        touch(f"data/{label}/1.png")
        save(f"data/{label}/1.xml", voc("1.png", [(label, (1, 2, 3, 4))]))
    assert ImageDataModule("data").class_names == ["cat", "dog"]


def test_a_class_may_be_called_train():
    touch("data/train/a.png", "data/bus/a.png", "data/test/a.png")
    assert ImageDataModule("data").class_names == ["bus", "test", "train"]


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["data/train/old/a.png", "data/bus/a.png"], "a split or a class"),
        (["data/train/x/a.png", "data/val/x/a.png", "data/valid/x/a.png"], "same split"),
        (["data/train/1.png", "data/test/2.png"], "no class folders"),
        (["data/images/1.png", "data/masks/1.png"], "no class folders"),
        (["data/a/1.png", "data/b/2.png", "data/all/a/1.png", "data/all/b/2.png"], "all is not a class"),
        (["data/train/x/a.png", "data/val/X/a.png"], "classes that training does not: 'X'"),
        (["data/x/a.png"], "None of the train images can be read"),
        ([], "does not exist"),
    ],
)
def test_unclear_folders_are_refused(paths, cause):
    touch(*paths)
    with pytest.raises((ValueError, FileNotFoundError), match=cause) as refusal:
        [ImageDataModule("data").dataset(split) for split in ("val", "train")]
    assert "ObjectDetector" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimages/001.jpg,007\nimages/é 2.png,NA\n",
        "\ufeffPath;Label\r\nimages\\001.jpg;007\r\n;\r\n\r\n./images/é 2.png;NA\r\n",
        "sep=;\nMy photos;;\n File Name ; CLASS ;\n001.jpg ; 007;\né 2.png;NA;",
        'id\tbreed\n001\t"007"\ne\u0301 2\tNA\n001\t007\n',
        ',id,path,note,label\n0,5,images/é 2.png,,NA\n1,6,images/001.jpg,"a,\nb",007\n',
    ],
)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(text):
    touch("data/images/001.jpg", "data/images/é 2.png")
    Path("data/labels.csv").write_bytes(text.encode())
    assert listed("data/labels.csv") == [("images/001.jpg", "007", None, None), ("images/é 2.png", "NA", None, None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"a/1.png,cat\n", "no header"),
        (b"path,label\n", "no rows"),
        (b"path,label,label\na/1.png,cat,dog\n", "twice"),
        (b"path,label\na/1.png,cat\n\nb/1.png,\n", "line 4: the label is empty"),
        (b"path,label\na/1.png,cat,dog\n", "line 2: it has more cells"),
        (b"path,label\na/1.png,cat\na/1.png,dog\n", "line 3: 'a/1.png' is listed before"),
        (b"path,label,split\na/1.png,cat,fold1\n", "'fold1' is none of"),
        (b"id,label\n1,cat\n", "could be any of 'a/1.png', 'b/1.png'"),
        (b"id,label\n2,cat\n", "--data.images"),
        (b"path,dx,age\na/1.png,cat,3\n", "columns are 'path', 'dx', 'age'. .*--data.label_column"),
        (b"name,label\n1,cat\n", "no column of paths"),
        (b"image,mask\na/1.png,b/1.png\n", "which column holds the labels"),
        (b"image,en\na/1.png,A cat sat on a mat\n", "which column holds the labels"),
        (b"file_name,text\na/1.png,A cat on a mat\n", "which column holds the labels"),
        (b'path,label\na/1.png,"cat\nb/1.png,dog\n', "line 2: a quotation mark"),
        ("path,label\na/1.png,café\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_unclear_csv_is_refused_with_its_line(text, cause):
    touch("a/1.png", "b/1.png")
    Path("labels.csv").write_bytes(text)
    with pytest.raises(ValueError, match=cause):
        listed("labels.csv")


def test_a_made_split_is_stratified_and_leaves_every_class_a_training_image():
    touch(
        *(
            f"data/{name}/{number}.png"
            for name, count in (("a", 50), ("b", 10), ("c", 2), ("d", 1))
            for number in range(count)
        )
    )
    samples = ImageDataModule("data").samples
    assert Counter(sample.label for sample in samples if sample.split == "val") == {"a": 10, "b": 2, "c": 1}
    assert samples != ImageDataModule("data", split_seed=1).samples


def test_groups_stay_on_one_side_of_the_split():
    paths = sorted(photos("data").glob("*/*"))
    lines = [f"{path},{path.parent.name},shoot{index // 3}" for index, path in enumerate(paths)]
    Path("labels.csv").write_text("\n".join(["path,label,group", *lines]))
    samples = ImageDataModule("labels.csv").samples
    train, val = ({sample.group for sample in samples if sample.split == split} for split in ("train", "val"))
    assert val
    assert not train & val
