"""Tables: which ones hold the labels, their columns, and the task that the labels show."""

import json
from pathlib import Path

import pytest

from rgc_lightning.finetune import ImageDataModule
from tests.photos import photo, touch
from tests.scenes import save


def listed(root="data", **settings):
    return {sample.path: sample[1:3] for sample in ImageDataModule(root, **settings).listing.samples}


def labelled(header, cells, delimiter=",", **settings):
    touch(*(f"{number:02}.png" for number in range(len(cells))))
    save(
        "labels.csv",
        "\n".join([f"path{delimiter}{header}", *(f"{n:02}.png{delimiter}{c}" for n, c in enumerate(cells))]),
    )
    listing = ImageDataModule("labels.csv", **settings).listing
    return listing.task, [sample.label for sample in listing.samples]


@pytest.mark.parametrize(
    ("table", "image", "text"),
    [
        ("{split}/metadata.csv", "{split}/1.png", "file_name,label\n1.png,{label}"),
        ("{split}/metadata.jsonl", "{split}/1.png", '{{"file_name": "1.png", "label": "{label}"}}\n\n'),
        ("{split}/_classes.csv", "{split}/1.png", "filename, cat, dog\n1.png, {cat:d}, {dog:d}"),
        ("{split}.csv", "{split}/1.png", "filename,label\n{split}/1.png,{label}"),
        ("{split}_labels.tsv", "{split}_images/1.png", "id\tbreed\n1\t{label}"),
        ("x/labels/{split}.csv", "x/images/{split}/1.png", "photo,class\nC:\\me\\{split}\\1.png,{label}"),
    ],
)
def test_a_table_for_each_split(table, image, text):
    expected = {}
    for split, label in (("train", "cat"), ("val", "dog"), ("test", "cat")):
        touch(f"data/{image.format(split=split)}")
        save(
            f"data/{table.format(split=split)}",
            text.format(split=split, label=label, cat=label == "cat", dog=label == "dog"),
        )
        expected[image.format(split=split)] = label, split
    assert listed() == expected


def test_kaggles_folder_with_an_unlabelled_test_table():
    touch("data/train_images/1.png", "data/test_images/1.png")
    save("data/train.csv", "id,breed\n1,cat")
    save("data/test.csv", "id,camera\n1,Nikon")
    save("data/sample_submission.csv", "id,breed\n1,dog")
    save("data/breeds.csv", "breed,size\ncat,small")
    assert listed() == {"train_images/1.png": ("cat", "train")}
    assert listed("data/train.csv") == {"train_images/1.png": ("cat", None)}


def test_class_folders_win_over_a_table_unless_it_is_metadata_with_labels():
    touch("data/cat/1.png", "data/dog/2.png")
    save("data/credits.csv", "file,photographer\ncat/1.png,A\ndog/2.png,B")
    save("data/metadata.csv", "file_name,text\ncat/1.png,A cat\ndog/2.png,A dog")
    assert [label for label, _ in listed().values()] == ["cat", "dog"]
    save("data/metadata.csv", "file_name,label\ncat/1.png,old\ndog/2.png,young")
    assert [label for label, _ in listed().values()] == ["old", "young"]


def test_folders_of_parts_are_no_classes_and_rival_tables_are_refused():
    touch("data/images_part_1/1.png", "data/images_part_2/2.png")
    save("data/entries.csv", "id,label\n1,cat\n2,dog")
    assert [label for label, _ in listed().values()] == ["cat", "dog"]
    save("data/fixed.csv", "id,label\n1,dog\n2,dog")
    with pytest.raises(ValueError, match=r"Any of 'entries\.csv', 'fixed\.csv'"):
        listed()


@pytest.mark.parametrize(
    ("header", "cells", "splits"),
    [
        ("data set", ["train", "valid", "test"], ["train", "val", "test"]),
        ("Usage", ["Training", "validate", "PrivateTest"], ["train", "val", "test"]),
        ("is_training_image", ["1", "1", "0"], ["train", "train", "test"]),
        ("is_test", ["False", "False", "True"], ["train", "train", "test"]),
        ("dataset", ["vienna", "boston", "oslo"], [None] * 3),
    ],
)
def test_a_split_column_of_any_name_is_kept(header, cells, splits):
    labelled(f"label,{header}", [f"cat,{cell}" for cell in cells])
    assert [split for _, split in listed("labels.csv").values()] == splits
    assert {split for _, split in listed("labels.csv", split_column="").values()} == {None}


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["train/a", "valid/a", "test/a"], ["train", "val", "test"]),
        (["x/seg_train", "x/seg_test", "x/more"], ["train", "test", None]),
    ],
)
def test_a_split_in_the_paths_is_kept(folders, splits):
    touch(*(paths := [f"{folder}/1.png" for folder in folders]))
    save("labels.csv", "\n".join(["path,label", *(f"{path},cat" for path in paths)]))
    assert [listed("labels.csv")[path][1] for path in paths] == splits


def test_folders_of_classes_that_mention_a_split_are_none():
    touch("train_station/1.png", "test_tube/1.png", "beach/1.png")
    save("labels.csv", "path,label\ntrain_station/1.png,0\ntest_tube/1.png,1\nbeach/1.png,2")
    assert {split for _, split in listed("labels.csv").values()} == {None}


def test_flags_name_the_columns():
    touch("a.png", "b.png")
    save("labels.csv", "id,scan,dx,label,case,side\n1,a,mole,x,c1,train\n2,b,nevus,y,c2,test")
    flags = {"path_column": "scan", "label_column": "DX", "group_column": "case", "split_column": "side"}
    samples = ImageDataModule("labels.csv", **flags).listing.samples
    assert samples == [("a.png", "mole", "train", "c1"), ("b.png", "nevus", "test", "c2")]
    with pytest.raises(ValueError, match=r"no group column 'ward' .* 'id', 'scan', 'dx'"):
        listed("labels.csv", **flags | {"group_column": "ward"})


@pytest.mark.parametrize("start", ["/data/upload/3/", "D:\\me\\images\\", "s3://bucket/", "{here}/images/"])
def test_another_machines_paths_are_found_by_their_ends(start):
    touch("images/a.png")
    save("labels.csv", f"id,image,label\n0,{start.format(here=Path.cwd())}a.png,cat")
    assert listed("labels.csv") == {"images/a.png": ("cat", None)}


@pytest.mark.parametrize(
    ("header", "cells", "task", "labels"),
    [
        ("a,b c", ["1,0", "0,1"], "multiclass", ["a", "b c"]),
        ("a,b", ["1.0,1.0", "0.0,1.0"], "multilabel", ["a|b", "b"]),
        ("a,text,Remarks", ["1.0e+00,0.0e+00,blurry", "0,1,"], "multiclass", ["a", "text"]),
        ("a,b", ["True,False", "False,False"], "multilabel", ["a", ""]),
        ("labels", ["spot", "rust", "spot rust", "rust spot"], "multilabel", ["spot", "rust", *["rust|spot"] * 2]),
        (
            "tags",
            ["No Finding", "Mass", "Edema", "Mass|Edema"],
            "multilabel",
            ["No Finding", "Mass", "Edema", "Edema|Mass"],
        ),
        ("tags", ['"a, b"', "a", "b", ""], "multilabel", ["a|b", "a", "b", ""]),
        ("tags", ["\"['red car', 'b']\"", "[]"], "multilabel", ["b|red car", ""]),
        ("tags", ["['cat']", "['dog']"], "multiclass", ["cat", "dog"]),
        ("label", ["golden retriever", "retriever", "pug dog", "bull dog"], "multiclass", None),
        ("label", ['"tench, Tinca tinca"', "cock"], "multiclass", ["tench, Tinca tinca", "cock"]),
        ("label", ["red shirt", "red hat", "blue shirt", "blue hat", "tan hat", "tan shirt"], "multiclass", None),
        ("age", ["31", "007", "4.0"], "multiclass", None),
        ("score", ["3.5", "-2", "1e-3"], "regression", ["3.5", "-2.0", "0.001"]),
    ],
)
def test_the_labels_show_the_task(header, cells, task, labels):
    assert labelled(header, cells) == (task, labels or cells)


@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("label", ["orange", "juice", "orange juice"], "one class or a list of labels"),
        ("label", ["clean", "spot rust", "rust spot"], "one class or a list of labels"),
        ("label", ["pet|cat", "pet|dog"], "one class or a list of labels"),
        ("label", [f"A photo of {number} cats" for number in range(10)], "Captions and ids are not classes"),
        ("price", list(range(100, 110)), "--data.task regression"),
        ("score", ["1.5", "2.5", "3.5", "n/a"], "line 5: expected a number, got 'n/a'"),
        ("score", ['"1,5"', '"2,25"'], "line 2: '1,5' may be a number or a list"),
        ("label", ['"[0, 1, 0]"', '"[1, 0, 0]"'], "line 2: a label repeats"),
    ],
)
def test_unclear_labels_are_refused(header, cells, cause):
    with pytest.raises(ValueError, match=cause):
        labelled(header, cells)


def test_the_task_and_several_label_columns_can_be_named():
    assert labelled("age", [31, 7], task="regression") == ("regression", ["31.0", "7.0"])
    assert labelled("score", ["1,5", "2"], ";") == ("regression", ["1.5", "2.0"])
    assert labelled("code", [1.1, 1.2], task="multiclass") == ("multiclass", ["1.1", "1.2"])
    assert labelled("tags", ["b a", "c"], task="multilabel") == ("multilabel", ["a|b", "c"])
    assert labelled("y,x,age", ["0.5,2,40"], label_column=["y", "x"]) == ("regression", ["2.0|0.5"])
    assert labelled("a,b,age", ["1,1,40"], label_column=["a", "b"]) == ("multilabel", ["a|b"])


def test_a_row_for_each_label_and_lists_in_json_lines():
    touch("a.png")
    save("labels.csv", "path,label\na.png,sea\na.png,boat")
    save("labels.jsonl", json.dumps({"file_name": "a.png", "labels": ["sea", "boat"]}))
    assert listed("labels.csv", task="multilabel") == listed("labels.jsonl") == {"a.png": ("boat|sea", None)}


def test_targets_and_their_stratified_splits():
    for number in range(50):
        photo(f"{number:02}.png", seed=number, size=(16, 16))
    save("numbers.csv", "\n".join(["path,size", *(f"{number:02}.png,{number + 0.5}" for number in range(50))]))
    targets = ImageDataModule("numbers.csv", 16).dataset("val").targets
    assert (targets[:, 0] // 10).long().bincount().tolist() == [2] * 5

    save("tags.csv", "\n".join(["path,common,rare", *(f"{n:02}.png,{int(n < 40)},{int(n < 5)}" for n in range(50))]))
    data = ImageDataModule("tags.csv", 16)
    assert data.class_names == ["common", "rare"]
    assert [data.dataset(split).targets.sum(0).tolist() for split in ("train", "val")] == [[32, 4], [8, 1]]
