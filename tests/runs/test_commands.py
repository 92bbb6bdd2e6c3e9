import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from PIL import Image

from rgc_lightning.cli import main
from tests.photos import COLOURS, SMALL, error_of, fit, metrics, photo, photos, rows, run


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def test_each_fit_fills_a_folder_of_its_own(capsys):
    root = photos("data")
    (root / "red/empty.png").touch()
    first, second = fit(root, epochs=2), fit(root, epochs=0)
    assert first != second
    assert capsys.readouterr().out.count(str(first) + "\n") == 2
    for folder in (first, second):
        assert {"config.yaml", "best.ckpt", "last.ckpt", "split.csv", "metrics.json"} < set(os.listdir(folder))  # noqa: PTH208
        assert metrics(folder)["initial"]["val/acc"] == 1
    assert [row["path"] for row in rows(first / "unreadable.csv")] == ["red/empty.png"]
    assert torch.load(first / "last.ckpt", weights_only=True)["global_step"] == metrics(first)["final"]["step"] == 6
    assert any(row["step"] == "0" and row["val/acc"] for row in rows(first / "logs/version_0/metrics.csv"))
    again = run("fit", "--config", first / "config.yaml")
    torch.testing.assert_close(weights(again / "last.ckpt"), weights(first / "last.ckpt"), rtol=0, atol=0)


def test_the_start_is_the_best_checkpoint_if_training_only_harms():
    folder = fit(photos("data"), "--model.solve_again", "false", "--model.lr", 100, epochs=2)
    assert metrics(folder)["final"]["val/acc"] < 1
    assert metrics(run("validate", "--ckpt_path", "best"))["val/acc"] == 1


def test_a_frozen_backbone_takes_no_epochs_and_one_image_a_class_needs_no_validation():
    folder = run("fit", "--data.root", photos("data", each=1), *SMALL, "--model.freeze_backbone", "true")
    assert torch.load(folder / "best.ckpt", weights_only=True)["global_step"] == 0
    main(["predict", "--ckpt_path", str(folder), "--data.root", "data"])
    assert [row["label"] for row in rows("predictions.csv")] == sorted(COLOURS)


def test_validation_later_uses_the_saved_split_and_other_data_whole():
    folder = fit(photos("data"), "--data.split_seed", 5)
    held_out = [row["path"] for row in rows(folder / "split.csv") if row["split"] == "val"]
    shutil.move(photos("data", each=20), "moved")
    again = run("validate", "--ckpt_path", folder / "last.ckpt", "--data.root", "moved")
    assert [row["path"] for row in rows(again / "predictions.csv")] == held_out
    assert metrics(again)["val/loss"] == pytest.approx(metrics(folder)["final"]["val/loss"], abs=0.01)
    other = run("test", "--ckpt_path", folder, "--data.root", photos("other", 9, {"red": COLOURS["red"]}, "jpg"))
    assert len(rows(other / "predictions.csv")) == 9
    assert metrics(other)["test/acc"] == 1


def test_training_images_are_never_scored_unannounced(capsys):
    fit(photos("pets🐱"), "--data.val_fraction", 0, epochs=0)
    assert "no image to test on" in error_of(capsys, "test", "--ckpt_path", "best")
    shutil.copytree("pets🐱/red", "some/red")
    run("test", "--ckpt_path", "best", "--data.root", "some")
    assert "trained on 10 of these" in capsys.readouterr().out


def test_a_new_csv_is_read_from_its_own_folder():
    for folder, colours in (("old", COLOURS), ("new", dict(zip(COLOURS, reversed(COLOURS.values()), strict=True)))):
        paths = [path.relative_to(folder) for path in photos(folder, 4, colours).glob("*/*")]
        labels = {colour: name for name, colour in COLOURS.items()}
        lines = [f"{path},{labels[colours[path.parent.name]]}" for path in paths]
        Path(folder, "labels.csv").write_text("\n".join(["path,label", *lines]))
    fit("old/labels.csv", "--data.images", "old", epochs=0)
    assert metrics(run("test", "--ckpt_path", "best", "--data.root", "new/labels.csv"))["test/acc"] == 1


def test_a_copied_checkpoint_resumes_in_a_new_folder_and_for_the_steps_asked():
    shutil.copy(fit(photos("data")) / "last.ckpt", "last.ckpt")
    Path("config.yaml").write_text("# mine")
    assert metrics(run("fit", "--ckpt_path", "last.ckpt", "--trainer.max_steps", 8))["final"]["step"] == 8
    assert Path("config.yaml").read_text() == "# mine"


def test_the_test_report_keeps_names_as_text():
    odd = {"=1+1": COLOURS["red"], "<b>é": COLOURS["blue"]}
    for split in ("train", "test"):
        photos(f"data/{split}", 6, odd)
    photo('data/test/=1+1/"><script>.png', COLOURS["blue"])
    folder = run("test", "--ckpt_path", fit("data", epochs=0))
    assert metrics(folder)["test/acc"] == pytest.approx(12 / 13)
    assert 0 < metrics(folder)["test/calibration_error"] < 0.5
    assert [(row["label"], float(row["recall"])) for row in rows(folder / "per_class.csv")] == [
        ("'=1+1", pytest.approx(6 / 7)),
        ("<b>é", 1),
    ]
    assert rows(folder / "confusions.csv") == [{"label": "'=1+1", "predicted": "<b>é", "images": "1"}]
    page = (folder / "mistakes.html").read_text()
    assert "&lt;b&gt;é" in page
    assert "<script>" not in page


def test_a_killed_run_resumes_to_the_same_weights_in_the_same_folder():
    args = ["fit", "--data.root", str(photos("data")), *SMALL, "--trainer.max_epochs", "12", "--model.ema", "0.9"]
    with subprocess.Popen([sys.executable, "-m", "rgc_lightning", *args]) as process:
        while process.poll() is None and not any(
            len(metrics(p.parent)["curve"]) > 2 for p in Path().glob("runs/*/metrics.json")
        ):
            time.sleep(0.01)
        process.kill()
    (killed,) = Path("runs").iterdir()
    assert 0 < torch.load(killed / "last.ckpt", weights_only=True)["global_step"] < 36
    assert run("fit", "--ckpt_path", "last") == killed
    assert [point["step"] for point in metrics(killed)["curve"]] == list(range(0, 37, 3))
    torch.testing.assert_close(weights(killed / "last.ckpt"), weights(run(*args) / "last.ckpt"), rtol=0, atol=0)


def test_a_failed_save_leaves_the_last_checkpoint_whole(monkeypatch, capsys):
    folder = fit(photos("data"))
    before = (folder / "last.ckpt").read_bytes()

    def fill_disk(checkpoint, path):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_disk)
    assert "No space" in error_of(capsys, "fit", "--ckpt_path", folder, "--trainer.max_epochs", 2)
    assert (folder / "last.ckpt").read_bytes() == before


def test_on_resume_a_flag_applies_or_is_refused(capsys):
    folder = fit(photos("data"), epochs=0)
    assert "model.lr" in error_of(capsys, "fit", "--ckpt_path", "last", "--model.lr", 0.5)
    assert "does not hold" in error_of(capsys, "fit", "--ckpt_path", "last", "--data.root", photos("x", suffix="jpg"))
    assert fit("data", "--ckpt_path", "last", epochs=2) == folder
    assert [point["step"] for point in metrics(folder)["curve"]] == [0, 3, 6]
    assert fit("data", "--ckpt_path", "best", epochs=3) != folder


def test_two_processes_validate_each_image_once():
    args = ["--data.root", str(photos("data", each=15)), *SMALL, "--trainer.devices", "2", "--trainer.max_epochs", "1"]
    subprocess.run([sys.executable, "-m", "rgc_lightning", "fit", *args], check=True, timeout=240)
    (folder,) = Path("runs").iterdir()
    alone = metrics(run("validate", "--ckpt_path", folder / "last.ckpt"))
    assert metrics(folder)["final"]["val/loss"] == pytest.approx(alone["val/loss"], abs=1e-4)


def test_predict_gives_top_classes_and_errors_and_spares_other_files(capsys):
    folder = fit(photos("data"), epochs=0)
    photo("new/deep/a.jpg", COLOURS["green"])
    Path("new/b.png").touch()
    args = ["predict", "--ckpt_path", str(folder), "--data.root", "new", "data/red/red0.png", "--output"]
    for _ in range(2):
        main([*args, "labels.csv", "--top_k", "2"])
    broken, green, red = rows("labels.csv")
    assert list(green) == ["path", "label", "probability", "label_2", "probability_2", "error"]
    assert (green["path"], green["label"], green["error"], red["label"]) == ("new/deep/a.jpg", "green", "", "red")
    assert float(green["probability"]) > float(green["probability_2"])
    assert (broken["label"], broken["error"]) == ("", "the file is empty")
    assert "not an earlier prediction" in error_of(capsys, *args, folder / "split.csv")


@pytest.mark.parametrize(
    ("options", "formats"),
    [([], "both"), (["--model.backbone", "test_vit"], "timm"), (["--model.gated_hidden", "3"], "onnx")],
)
def test_exports_reproduce_the_checkpoint_from_raw_files(options, formats, capsys):
    folder = str(fit(photos("data", suffix="jpg"), *options) / "last.ckpt")
    main(["predict", "--ckpt_path", folder, "--data.root", "data", "--trainer.precision", "32-true"])
    export = ["export", "--ckpt_path", folder, "--output", "model"]
    main([*export, "--format", formats])
    expected = rows("predictions.csv")

    def check(preprocessing, names, model):
        transform = timm.data.create_transform(**preprocessing)
        best = model(torch.stack([transform(Image.open(row["path"])) for row in expected])).softmax(1).max(1)
        assert [names[index] for index in best.indices] == [row["label"] for row in expected]
        assert best.values.tolist() == pytest.approx([float(row["probability"]) for row in expected], abs=1e-4)

    if formats != "onnx":
        model = timm.create_model("local-dir:model", pretrained=True).eval()
        config = timm.data.resolve_data_config(model=model, use_test_size=True)
        check(config, model.pretrained_cfg["label_names"], model)
    if formats != "timm":
        session = onnxruntime.InferenceSession("model/model.onnx")
        stored = {
            key: json.loads(session.get_modelmeta().custom_metadata_map[key]) for key in ("preprocessing", "labels")
        }
        check(*stored.values(), lambda images: torch.tensor(session.run(None, {"images": images.numpy()})[0]))
    capsys.readouterr()
    assert ("no gated softmax" if formats == "onnx" else "--overwrite") in error_of(capsys, *export)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("train", "no command 'train'"),
        ("fit", "data.root"),
        ("fit --data.root missing", "does not exist"),
        ("fit --data.root data --model.backbone resnet8", "resnet18"),
        ("fit --data.root data --model.lr fast", "model.lr"),
        ("fit --data.root data --epochs 3", "--epochs"),
        ("fit --data.root data --config missing.yaml", "missing.yaml"),
        ("fit --data.root data --ckpt_path last", "No run under runs"),
        ("test --data.root data", "needs --ckpt_path"),
        ("predict --data.root data", "--ckpt_path"),
        ("predict --data.root data --ckpt_path data/red/red0.png", "not a checkpoint"),
        ("predict --data.root data --ckpt_path future.ckpt", "format 99"),
        ("compare", "data.root"),
    ],
)
def test_a_mistake_gives_one_line_and_no_run_folder(args, cause, capsys):
    photos("data", each=2)
    torch.save({"state_dict": {}, "rgc_lightning": {"format_version": 99}}, "future.ckpt")
    assert cause in error_of(capsys, *args.split())
    assert not Path("runs").exists()
