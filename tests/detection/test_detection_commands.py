import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Trainer
from PIL import Image

from rgc_lightning.cli import main
from rgc_lightning.compare.dashboard import build_workspace
from rgc_lightning.compare.measures import MAP
from rgc_lightning.detection import DetectionDataModule, ObjectDetector
from tests.photos import error_of, metrics, rows, run
from tests.scenes import TINY, coco, coco_folder, save, scene, scenes, tiny_flags

CONFIGS = Path(__file__).parents[2] / "configs"
FCOS = ["--model", "ObjectDetector", "--model.architecture", "fcos", *tiny_flags("fcos")]


@pytest.mark.parametrize("name", ["detr", "faster_rcnn", "fcos"])
def test_each_config_fits_from_rgc_and_validates_to_the_same_figure(name, capsys):
    folder = run("fit", "--config", CONFIGS / f"{name}.yaml", *tiny_flags(name), "--data.root", coco_folder())
    assert "RGC solved" in capsys.readouterr().out
    assert {"val/map_50", "val/map"} < metrics(folder)["initial"].keys()
    assert Path(yaml.safe_load((folder / "config.yaml").read_text())["data"]["init_args"]["root"]).is_absolute()
    again = metrics(run("validate", "--ckpt_path", folder / "last.ckpt"))
    assert again["val/map_50"] == metrics(folder)["final"]["val/map_50"]


def test_a_detector_learns_and_is_tested_and_drawn_in_the_files_own_pixels(capsys):
    root = coco_folder(count=20, names=("=<b>é", "blue"))
    folder = run("fit", *FCOS, "--data.root", root, "--trainer.max_epochs", 6, "--model.lr", 0.003, "--data.flip=false")
    best = max(point["val/map_50"] for point in metrics(folder)["curve"])
    assert best > 0.8

    shutil.move(root, "moved")
    report = run("test", "--ckpt_path", "best", "--data.root", "moved")
    assert metrics(report)["test/map_50"] == pytest.approx(best)
    held_out = {row["path"] for row in rows(folder / "split.csv") if row["split"] == "val"}
    assert {row["path"] for row in rows(report / "predictions.csv")} == held_out
    classes = {row["label"]: float(row["ap_50"]) for row in rows(report / "per_class.csv")}
    assert (classes["'=<b>é"] + classes["blue"]) / 2 == pytest.approx(best)
    assert (report / "detections.html").read_text().count("data:image/jpeg") == len(held_out)

    scene("new/deep/a.png", [("blue", (560, 100, 860, 400))], size=(960, 640))
    Path("new/b.png").touch()
    predict = ["predict", "--ckpt_path", str(folder), "--data.root", "new"]
    main([*predict, "--threshold", "0.1", "--draw", "drawn"])
    broken, first, *_ = rows("predictions.csv")
    assert (broken["error"], first["path"], first["label"]) == ("the file is empty", "new/deep/a.png", "blue")
    assert [float(first[name]) for name in ("xmin", "ymin", "xmax", "ymax")] == pytest.approx(
        [560, 100, 860, 400], abs=70
    )
    drawing = Image.open("drawn/deep/a.png.boxes.jpg").resize((960, 640))
    assert drawing.getpixel((round(float(first["xmax"])) - 1, 250)) == pytest.approx((213, 94, 0), abs=90)
    main([*predict, "--threshold", "1"])
    assert [row["label"] for row in rows("predictions.csv")] == ["", ""]
    assert "--top_k does not apply" in error_of(capsys, *predict, "--top_k", 2)
    assert "classifiers only" in error_of(capsys, "export", "--ckpt_path", folder, "--output", "model")


def test_a_cut_run_resumes_to_the_same_weights_and_refuses_changes(monkeypatch, capsys):
    args = [*FCOS, "--data.root", coco_folder(), "--trainer.max_epochs", 2]
    whole = run("fit", *args)
    with monkeypatch.context() as patch:
        patch.setattr(ObjectDetector, "on_train_epoch_start", lambda self: 1 / (1 - self.current_epoch))
        assert "ZeroDivisionError" in error_of(capsys, "fit", *args)
    assert "model.lr" in error_of(capsys, "fit", "--ckpt_path", "last", "--model.lr", 0.5)
    resumed = run("fit", "--ckpt_path", "last")
    assert resumed != whole
    first, second = (torch.load(each / "last.ckpt", weights_only=True)["state_dict"] for each in (whole, resumed))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_help_shows_the_flags_of_the_classes_that_are_named(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--config", str(CONFIGS / "detr.yaml"), "--help"])
    assert {"--model.architecture", "--data.format"} < set(capsys.readouterr().out.split())


def test_a_plain_trainers_checkpoint_names_its_own_classes():
    trainer = Trainer(max_epochs=0, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(
        ObjectDetector("fcos", pretrained=False, **TINY["fcos"]), DetectionDataModule(coco_folder(), image_size=64)
    )
    trainer.save_checkpoint("plain.ckpt")
    assert "val/map_50" in metrics(run("validate", "--ckpt_path", "plain.ckpt", "--data.root", "data"))


def test_a_study_compares_map_and_logs_its_drawings(capsys):
    study = ["compare", "--config", str(CONFIGS / "fcos.yaml"), *tiny_flags("fcos"), "--data.root", str(coco_folder())]
    main([*study, "--seeds", "0", "--lrs", "0.001", "--output", "study", "--wandb"])
    printed = capsys.readouterr().out
    assert "learning rate 0.001 (head x10," in printed
    assert "RAND's final mAP@0.5" in printed
    final = metrics(Path("study/runs/rgc-lr0.001-seed0"))["final"]["val/map_50"]
    assert float(rows("study/summary.csv")[1]["final_map_50"]) == pytest.approx(final)
    assert "Validation mAP@0.5: mean" in Path("study/report.html").read_text()
    assert list(Path("study").rglob("media/images/report/detections*"))
    assert "val/acc" not in build_workspace("someone", "project", MAP)._to_model().model_dump_json()
    assert "no arm 'probe'" in error_of(capsys, *study, "--arms", "probe")


def test_two_processes_with_unequal_shares_score_each_image_once():
    args = [*FCOS, "--data.root", str(coco_folder(count=14)), "--trainer.devices=2", "--trainer.max_epochs=3"]
    folder = run("fit", *args, "--trainer.strategy=ddp_fork")
    assert sum(row["split"] == "val" for row in rows(folder / "split.csv")) % 2
    alone = metrics(run("validate", "--ckpt_path", folder / "last.ckpt"))
    assert metrics(folder)["final"]["val/map_50"] == pytest.approx(alone["val/map_50"], abs=1e-4)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--data.root data/images", "Found no COCO JSON or VOC XML"),
        ("--data.root data --model.architecture yolo", "architecture"),
        ("--data.root data --model.backbone resnet8", "resnet18"),
        ("--data.root data --model.fpn_channels 50", "multiple of 64"),
        ("--data.root data --model.architecture detr", "Leave out `backbone`"),
        ('--data.root data --model.network_args {"nms_tresh":0.5}', "takes no 'nms_tresh'"),
        ("--data.root data --trainer.precision bf16-true", "round the boxes"),
    ],
)
def test_a_mistake_gives_one_line(args, cause, capsys):
    coco_folder(count=3)
    assert cause in error_of(capsys, "fit", *FCOS, *args.split())


def test_a_second_file_over_the_same_folder_is_scored_whole_unless_it_has_no_box(capsys):
    drawn = list(scenes("data", 16).items())
    save("data/train.json", coco(dict(drawn[:10])))
    save("data/test.json", coco(dict(drawn[10:])))
    run("fit", *FCOS, "--data.root", "data/train.json", "--trainer.max_epochs", 0)
    run("test", "--ckpt_path", "best", "--data.root", "data/test.json")
    assert "test: 6 images" in capsys.readouterr().out
    save("data/test.json", coco(dict(drawn[10:])) | {"annotations": []})
    assert "no usable box" in error_of(capsys, "test", "--ckpt_path", "best", "--data.root", "data/test.json")
