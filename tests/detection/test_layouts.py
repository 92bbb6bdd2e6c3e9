import json
import re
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
        ("x.json", broken("images", id=0), "image number 2: the id 0 is taken"),
        ("x.json", broken("images", file_name="a.jpg"), "annotated twice"),
        ("x.json", broken("images", file_name=""), "image number 2: '' is no file name"),
        ("x.json", broken("categories", name=" "), "category number 2: the class has no name"),
        ("x.json", coco({"z.jpg": CAT}), "--data.images"),
        ("x.json", coco({"c.jpg": CAT}), "could be any of 'one/c.jpg', 'two/c.jpg'"),
        ("a.xml", "<annotation><object>", "a.xml is not a valid VOC annotation"),
        ("data.yaml", "names: [cat", "data.yaml is not valid YAML"),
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


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.json", broken("annotations", category_id=99), "no category has the id 99"),
        ("x.json", broken("annotations", bbox=None), "it has no 'bbox'"),
        ("x.json", broken("annotations", bbox=[1, 2, 3, "wide"]), "'wide'"),
        ("a.xml", voc("a.jpg", DOG + CAT).replace("ymax", "y", 2), "it has no <ymax>"),
    ],
)
def test_one_bad_box_and_unrelated_files_do_not_stop_a_set(name, content, cause):
    touch("a.jpg", "b.jpg", "empty.json", "empty.xml")
    save(f"data/{name}", content)
    save("data/output/instances_predictions.json", [{"bbox": [1, 2, 3, 4]}])
    save("data/output/metrics.json", '{"iteration": 19}\n{"iteration": 39}')
    assert listed()["a.jpg"] == (None, CAT)
    annotations = DetectionDataModule("data").listing.annotations.values()
    assert [cause in problem for each in annotations for *_, problem in each.rejected] == [True]


@pytest.mark.parametrize(("plain", "held_out"), [("ANNOTATIONS", "Validation_Annotations"), ("cars", "cars_val")])
def test_voc_with_a_folder_for_validation(plain, held_out):
    for images, notes, boxes in (("IMAGES", plain, CAT), ("Validation_Images", held_out, DOG)):
        touch(f"{images}/1.jpg")
        save(f"data/{notes}/1.xml", voc("1.jpg", boxes))
    assert listed() == {"IMAGES/1.jpg": (None, CAT), "Validation_Images/1.jpg": ("val", DOG)}


def test_a_rotated_box_becomes_the_upright_box_around_it():
    touch("a.jpg")
    content = coco({"a.jpg": [("cat", (18, 27, 78, 37))]})
    content["annotations"][0]["attributes"] = {"rotation": 90.0}
    save("data/boxes.json", content)
    assert listed()["a.jpg"][1][0][1] == pytest.approx((43, 2, 53, 62))
    assert listed(legacy=True)["a.jpg"][1][0][1] == (18, 27, 78, 37)

    cvat = "<attributes><attribute><name>rotation</name><value>-45</value></attribute></attributes></object>"
    turned = "<robndbox><cx>30</cx><cy>30</cy><w>20</w><h>20</h><angle>0.785398</angle></robndbox>"
    plain, reach = voc("a.jpg", [("cat", (20, 20, 40, 40))]), 200**0.5
    for text in (plain.replace("</object>", cvat), re.sub("<bndbox>.*</bndbox>", turned, plain)):
        save("data/a.xml", text)
        assert listed(format="voc")["a.jpg"][1][0][1] == pytest.approx((30 - reach,) * 2 + (30 + reach,) * 2)


@pytest.mark.parametrize(
    ("image", "label", "files"),
    [
        ("{}/images/1.jpg", "{}/labels/1.txt", {"data.yaml": "train: ../a/images\nval: ../b/images\nnames: [no, 007]"}),
        (
            "images/{}/1.jpg",
            "labels/{}/1.txt",
            {"x.yml": "train: /x/images/a\nval: [images/b]\nnames: {0: no, 1: 007}"},
        ),
        ("{}/1.jpg", "{}/1.txt", {"obj.names": "no\r\n007\r\n", "train.txt": "x/a/1.jpg", "valid.txt": "./b/1.jpg"}),
    ],
)
def test_yolo_layouts(image, label, files):
    for folder, number in (("a", 0), ("b", 1)):
        touch(image.format(folder))
        save(f"data/{label.format(folder)}", f"{number} 0.5 0.5 0.5 0.25\n")
    for name, text in (files | {"README.txt": "2 folders"}).items():
        save(f"data/{name}", text)
    corners = (0.25, 0.375, 0.75, 0.625)
    expected = {image.format("a"): ("train", [("no", corners)]), image.format("b"): ("val", [("007", corners)])}
    assert listed() == expected
    assert all(listed(f"data/{name}") == expected for name in files if name.endswith("ml"))


def test_yolo_polygons_background_and_a_validation_split_that_repeats_training():
    touch("images/1.jpg", "images/2.jpg")
    save("data/labels/1.txt", "0 0.5 0.1 0.9 0.5 0.5 0.8 0.2 0.5\n3 0.5 0.5 0.1 0.1\n0 0.5\n")
    save("data/data.yaml", "train: images\nval: images\ntest: ../test/images/x\nnames: [cat]")
    assert listed() == {"images/1.jpg": ("train", [("cat", (0.2, 0.1, 0.9, 0.8))]), "images/2.jpg": ("train", [])}
    assert len(DetectionDataModule("data").listing.annotations["images/1.jpg"].rejected) == 2
