import json
from pathlib import Path

import pytest

from rgc_lightning.detection import DetectionDataModule
from tests.scenes import coco, save, voc

CAT, DOG = [("cat", (1, 2, 30, 40))], [("dog", (5, 6, 70, 60))]


def touch(*paths):
    for path in paths:
        save(f"data/{path}", "")


def listed(root="data", **settings):
    listing = DetectionDataModule(root, **settings).listing
    return {
        each.path: (each.split, [box[:2] for box in listing.annotations[each.path].boxes]) for each in listing.samples
    }


def notes():
    return " ".join(DetectionDataModule("data").listing.notes)


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017/1.jpg"),
        ("{}/_annotations.coco.json", "{}/1.jpg"),
        ("{}.json", "images/{}/1.jpg"),
        ("{}/labels.json", "{}/data/1.jpg"),
        ("{}/1.xml", "{}/1.jpg"),
        ("labels/{}/1.xml", "images/{}/1.jpg"),
    ],
)
def test_a_name_that_repeats_between_splits_finds_its_own_image_and_never_its_namesake(annotations, images):
    for split, boxes in (("train", CAT), ("valid", DOG)):
        touch(images.format(split))
        content = voc("1.jpg", boxes) if annotations.endswith("xml") else coco({"1.jpg": boxes})
        save(f"data/{annotations.format(split)}", content)
    assert listed() == {images.format("train"): ("train", CAT), images.format("valid"): ("val", DOG)}
    Path("data", images.format("valid")).unlink()
    found = listed()
    assert found.pop(images.format("train")) == ("train", CAT)
    assert [(Path("data", path).exists(), split) for path, (split, _) in found.items()] == [(False, "val")]


@pytest.mark.parametrize("name", ["a.jpg", "images\\a.jpg", "./images/a.jpg", "/home/me/photos/a.jpg", "C:\\x\\a.jpg"])
def test_one_coco_file_finds_images_by_names_from_another_computer(name):
    touch("images/a.jpg")
    save("data/annotations/train.json", coco({name: CAT}))
    assert listed("data/annotations/train.json") == {"images/a.jpg": (None, CAT)}
    Path("data/images").rename("elsewhere")
    assert listed("data", images="elsewhere") == {"a.jpg": ("train", CAT)}


def test_categories_are_matched_by_name_whatever_their_ids():
    touch("a.jpg", "b.jpg")
    train = coco({"a.jpg": CAT}, ids={"cat": 90, "007": 4, "pets": 0})
    train["categories"][0]["supercategory"] = "pets"
    train["annotations"][0] |= {"category_id": "90", "image_id": "0"}
    save("data/train.json", train)
    Path("data/val.json").write_text(json.dumps(coco({"b.jpg": DOG + CAT}, ids={"dog": 90, "cat": 1})), "utf-8-sig")
    assert listed() == {"a.jpg": ("train", CAT), "b.jpg": ("val", DOG + CAT)}
    assert DetectionDataModule("data").class_names == ["007", "cat", "dog"]


def test_an_image_in_two_splits_is_not_trained_on_and_other_files_are_said():
    touch("a.jpg", "b.jpg", "c.jpg")
    for name, members in (("train", "ab"), ("val", "b"), ("all", "abc")):
        save(f"data/{name}.json", coco({f"{each}.jpg": CAT for each in members}))
    assert listed() == {"a.jpg": ("train", CAT), "b.jpg": ("val", CAT)}
    for said in ("of a split: 'all.json'", "or else in val: 'b.jpg'", "no annotation: 'c.jpg'"):
        assert said in notes()


@pytest.mark.parametrize(
    "lists", [{"train": "a", "val": "b", "trainval": "a\nb"}, {"trainval": "a\r\nb", "val": "b.jpg"}]
)
def test_the_voc_devkit_is_split_by_its_main_lists(lists):
    for name in "abc":
        touch(f"VOC2012/JPEGImages/{name}.jpg", f"VOC2012/SegmentationClass/{name}.png")
        save(f"data/VOC2012/Annotations/{name}.xml", voc("a.jpg", CAT))  # a stale <filename>
    for name, text in (lists | {"cat_train": "b 1", "test": "d"}).items():
        save(f"data/VOC2012/ImageSets/Main/{name}.txt", text)
    save("data/VOC2012/ImageSets/Segmentation/train.txt", "b")
    assert listed() == {"VOC2012/JPEGImages/a.jpg": ("train", CAT), "VOC2012/JPEGImages/b.jpg": ("val", CAT)}
    assert "in no list of ImageSets: 'VOC2012/Annotations/c.xml'" in notes()
    assert "with no XML file: 'd'" in notes()


def test_coco_is_preferred_and_voc_can_be_asked_for():
    touch("a.jpg")
    save("data/boxes.json", coco({"a.jpg": CAT}))
    part = "<part><name>paw</name><bndbox><xmin>0</xmin></bndbox></part><name>"
    save("data/a.xml", voc("a.jpg", DOG).replace("<name>", part))
    assert (listed(), listed(format="voc")) == ({"a.jpg": (None, CAT)}, {"a.jpg": (None, DOG)})
    assert "--data.format voc" in notes()


def test_a_made_split_holds_the_rare_class_and_keeps_roboflows_copies_together():
    drawn = {f"{n}_jpg.rf.{copy}f.jpg": CAT + (DOG if n < 2 else []) for n in range(20) for copy in range(3)}
    touch(*drawn)
    save("data/boxes.json", coco(drawn))
    samples = DetectionDataModule("data").samples
    train, val = ({each.path.split("_")[0] for each in samples if each.split == split} for split in ("train", "val"))
    assert not train & val
    assert (len(val), len(val & {"0", "1"})) == (5, 1)


def broken(section, **changes):
    content = coco({"a.jpg": CAT, "b.jpg": DOG})
    content[section][1] = {key: value for key, value in (content[section][1] | changes).items() if value is not None}
    return content


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.json", '{"images": [', "x.json is not valid JSON"),
        ("x.json", {"name": "settings"}, "Found no COCO JSON or VOC XML"),
        ("x.json", broken("annotations", category_id=99), "annotation number 2: no category has the id 99"),
        ("x.json", broken("annotations", bbox=None), "annotation number 2: it has no 'bbox'"),
        ("x.json", broken("annotations", bbox=[1, 2]), "expected a bbox of"),
        ("x.json", broken("images", id=0), "image number 2: the id 0 is taken"),
        ("x.json", broken("images", file_name="a.jpg"), "annotated twice"),
        ("x.json", broken("images", file_name=""), "image number 2: '' is no file name"),
        ("x.json", broken("categories", name=" "), "category number 2: the class has no name"),
        ("x.json", coco({"z.jpg": CAT}), "--data.images"),
        ("x.json", coco({"c.jpg": CAT}), "could be any of 'one/c.jpg', 'two/c.jpg'"),
        ("a.xml", "<annotation><object>", "a.xml is not a valid VOC annotation"),
        ("a.xml", voc("a.jpg", CAT).replace("ymax", "y"), "a 'cat' has no <ymax>"),
    ],
)
def test_unclear_annotations_are_refused_with_their_place(name, content, cause):
    touch("a.jpg", "b.jpg", "one/c.jpg", "two/c.jpg")
    save(f"data/{name}", content)
    with pytest.raises(ValueError, match=cause):
        listed()


def test_one_file_over_the_folders_of_several_splits_keeps_them_apart():
    paths = ["train/a.jpg", "valid/b.jpg", "test/c.jpg"]
    touch(*paths)
    save("data/annotations.json", coco(dict.fromkeys(paths, CAT)))
    assert {path: split for path, (split, _) in listed().items()} == dict(
        zip(paths, ["train", "val", "test"], strict=True)
    )


def test_a_class_folder_that_mentions_a_split_is_not_taken_for_one():
    for folder in ("beaker", "test_tube"):
        touch(f"{folder}/1.jpg")
        save(f"data/{folder}/1.xml", voc("1.jpg", CAT))
    with pytest.raises(ValueError, match="whether the folder 'test_tube' is a split"):
        listed()


def test_masks_and_other_cameras_never_stand_in_for_an_image():
    touch("train_images/0.png", "masks/0.png")
    save("data/annotations.json", coco({"0.png": CAT}))
    with pytest.raises(ValueError, match="could be any of"):
        listed()
    touch("cam1/2.png", "cam2/1.png")
    save("data/annotations.json", coco({"cam1/1.png": CAT, "cam1/2.png": DOG}))
    assert listed().keys() == {"cam1/1.png", "cam1/2.png"}


def test_voc_names_that_repeat_between_subfolders():
    for folder, split, boxes in (("a", "train", CAT), ("b", "val", DOG)):
        touch(f"JPEGImages/{folder}/1.png")
        save(f"data/Annotations/{folder}/1.xml", voc("1.png", boxes))
        save(f"data/ImageSets/Main/{split}.txt", f"{folder}/1\n")
    assert listed() == {"JPEGImages/a/1.png": ("train", CAT), "JPEGImages/b/1.png": ("val", DOG)}
