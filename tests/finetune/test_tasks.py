"""Multi-label and regression tables through every command, with scikit-learn's metrics as the oracle."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score, mean_absolute_error, r2_score

from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from tests.photos import SMALL, error_of, fit, main, metrics, photo, rows, run
from tests.tables import TAGS, measured, tagged
from tests.toys import trainer


def columns(table, prefix, names):
    return np.array([[float(row[prefix + name]) for name in names] for row in table])


def exported_outputs(paths):
    """Return what the timm export and the ONNX export give."""
    main(["export", "--ckpt_path", "last", "--output", "model", "--format", "both"])
    model = timm.create_model("local-dir:model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    images = torch.stack([transform(Image.open(path)) for path in paths])
    (of_onnx,) = onnxruntime.InferenceSession("model/model.onnx").run(None, {"images": images.numpy()})
    return model(images).detach().numpy(), of_onnx


def predicted(*options):
    main(["predict", "--ckpt_path", "last", "--data.root", ".", "--trainer.precision", "32-true", *options])
    return rows("predictions.csv")


def test_several_labels_from_fit_to_export(capsys):
    folder = fit(tagged())
    assert metrics(folder)["initial"]["val/map"] > 0.95 < metrics(folder)["final"]["val/map"]

    tested = run("test", "--ckpt_path", "last")
    table = rows(tested / "predictions.csv")
    truth = np.array([[name in row["label"] for name in [*TAGS, "rare"]] for row in table])
    chances = columns(table, "probability_", [*TAGS, "rare"])
    assert not truth[:, 3].any()
    assert metrics(tested)["test/map"] == pytest.approx(average_precision_score(truth[:, :3], chances[:, :3]))
    assert metrics(tested)["test/f1"] == pytest.approx(f1_score(truth, chances >= 0.5, average="micro"))
    assert sorted(row["label"] for row in rows(tested / "per_class.csv")) == TAGS
    wrong = sum(row["label"] != row["predicted"] for row in table)
    assert f"{wrong} of {len(table)} images are wrong" in (tested / "mistakes.html").read_text()

    names = ImageClassifier.load(folder / "last.ckpt").class_names
    for threshold in (0.5, 0.9):
        table = predicted("--threshold", str(threshold))
        chances = columns(table, "probability_", names)
        assert [set(row["label"].split("|")) - {""} for row in table] == [
            set(np.array(names)[each >= threshold]) for each in chances
        ]
    for logits in exported_outputs(row["path"] for row in table):
        np.testing.assert_allclose(torch.tensor(logits).sigmoid(), chances, atol=1e-4)
    assert "--top_k does not apply" in error_of(
        capsys, "predict", "--ckpt_path", "last", "--data.root", ".", "--top_k", 2
    )


def test_numbers_from_fit_to_export():
    names = ["blueness", "redness"]
    fit(measured(1e-9, header="redness,blueness"), "--data.label_column", "[redness, blueness]", "--model.ema", 0.5)
    tested = run("test", "--ckpt_path", "last")
    table = rows(tested / "predictions.csv")
    truth, values = (columns(table, prefix, names) for prefix in ("true_", "predicted_"))
    assert 0.8 < metrics(tested)["test/r2"] == pytest.approx(r2_score(truth, values), abs=1e-4)
    assert metrics(tested)["test/mae"] == pytest.approx(mean_absolute_error(truth, values), rel=1e-4, abs=0)
    scores = {row["target"]: float(row["r2"]) for row in rows(tested / "per_class.csv")}
    assert [scores[name] for name in names] == pytest.approx(
        r2_score(truth, values, multioutput="raw_values"), abs=1e-4
    )

    table = predicted()
    values = columns(table, "predicted_", names)
    assert 90e-9 < values.mean() < 160e-9
    for outputs in exported_outputs(row["path"] for row in table):
        np.testing.assert_allclose(outputs, values, rtol=1e-4)
    assert json.loads(Path("model/config.json").read_text())["task"] == "regression"


def test_regression_trains_alike_in_any_unit():
    curves = [metrics(fit(measured(*unit), epochs=2))["curve"] for unit in ((1e-4, 0), (300, 1e5))]
    small, large = ([point["val/r2"] for point in curve] for curve in curves)
    assert small == pytest.approx(large, abs=0.02)
    assert min(small) > 0.7


def test_a_resumed_regression_keeps_its_task_and_its_scale():
    measured()
    lines = [f"{number}.png,{number % 7}" for number in range(60)]
    Path("labels.csv").write_text("\n".join(["path,count", *lines]))
    folder = fit("labels.csv", "--data.task", "regression")
    before = ImageClassifier.load(folder / "last.ckpt")
    photo("new.png", seed=99)
    Path("labels.csv").write_text("\n".join(["path,count", *lines, "new.png,1000"]))
    (scores,) = trainer().validate(before, ImageDataModule("labels.csv"), verbose=False)
    assert scores["val/mae"] == pytest.approx(metrics(folder)["final"]["val/mae"], rel=1e-4)
    run("fit", "--ckpt_path", "last", "--trainer.max_epochs", 2)
    assert ImageClassifier.load(folder / "last.ckpt").objective.settings() == before.objective.settings()


def test_balanced_weights_raise_a_rare_labels_probability():
    table, chances = tagged(24), []
    for weights in (None, "balanced"):
        torch.manual_seed(0)
        model = ImageClassifier("test_resnet", pretrained=False, image_size=32, class_weights=weights, mixup=0.2)
        trainer(RGCHeadInit(), max_epochs=1).fit(model, data := ImageDataModule(table))
        chances.append(model.eval().predict_step(next(iter(data.val_dataloader())), 0)[:, 2].mean())
    assert model.class_names[2] == "rare"
    assert chances[1] > 2 * chances[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--model.class_weights", "balanced"], "no classes"), (["--model.gated_hidden", "2"], "gated softmax")],
)
def test_options_for_classes_are_refused_for_numbers(flags, cause, capsys):
    assert cause in error_of(capsys, "fit", "--data.root", measured(count=10), *SMALL, *flags)


def test_one_validation_image_or_one_label_is_enough():
    assert metrics(fit(measured(count=4)))["final"]["val/r2"] == 0
    Path("labels.csv").write_text("\n".join(["path,tags", *(f"{n}.png,{'red' * (n % 2)}" for n in range(4))]))
    assert metrics(fit("labels.csv", "--data.task", "multilabel"))["final"]["val/map"] > 0


@pytest.mark.parametrize(("write", "score", "noun"), [(tagged, "val/map", "mAP"), (measured, "val/r2", "R²")])
def test_a_study_is_judged_by_the_tasks_score(write, score, noun):
    settings = ["--data.root", write(count=30), *SMALL, "--trainer.max_epochs", "1", "--output", "study"]
    main(["compare", *settings, "--seeds", "0", "1", "--lrs", "0.001"])
    rand, rgc, multi_depth = rows("study/summary.csv")
    finals = [metrics(folder)["final"][score] for folder in Path("study/runs").glob("rgc*")]
    assert float(rgc[f"final_{score[4:]}"]) == pytest.approx(np.mean(finals), abs=1e-6)
    assert min(float(arm[f"initial_{score[4:]}"]) for arm in (rgc, multi_depth)) > float(rand[f"initial_{score[4:]}"])
    assert noun in Path("study/report.html").read_text(encoding="utf-8")


def test_two_processes_give_the_map_of_one():
    settings = [
        "--data.root",
        tagged(),
        *SMALL,
        "--trainer.max_epochs",
        "1",
        "--init",
        "rand",
        "--trainer.devices",
        "2",
    ]
    subprocess.run([sys.executable, "-m", "rgc_lightning", "fit", *settings], check=True, timeout=240)
    (folder,) = Path("runs").iterdir()
    alone = metrics(run("validate", "--ckpt_path", folder / "last.ckpt"))
    assert alone == pytest.approx({name: metrics(folder)["final"][name] for name in alone}, abs=1e-4)
