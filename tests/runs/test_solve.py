"""`solve`, going on from its checkpoint, and a multi-depth `fit`."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from rgc_lightning import MultiDepthClassifier
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.runs.run import Run
from rgc_lightning.runs.settings import SOLVE_BACKBONE
from tests.photos import SMALL, error_of, fit, main, metrics, rows, run
from tests.textures import gratings

QUIET = SMALL[-6:]


def solve(root, *args):
    return run("solve", "--data.root", root, *SMALL, *args)


def go_on(folder, root, *args):
    return run("fit", "--data.root", root, "--model.weights", folder / "best.ckpt", *QUIET, *args)


def model_of(folder):
    return ImageClassifier.load(folder / "best.ckpt")


def held_out(folder):
    return {row["path"] for row in rows(folder / "split.csv") if row["split"] == "val"}


@pytest.mark.filterwarnings("error:While compiling")
def test_solve_takes_no_step_and_the_other_commands_take_its_folder():
    folder = solve(gratings("photos"))
    final, network = metrics(folder)["final"], model_of(folder).network
    assert folder.name.endswith("-solve")
    assert isinstance(network, MultiDepthClassifier)
    assert final["step"] == 0
    assert final["val/acc"] > 0.8
    assert all(not norm.running_mean.any() for norm in network.modules() if hasattr(norm, "running_mean"))
    assert metrics(run("test", "--ckpt_path", folder, *QUIET))["test/acc"] == pytest.approx(final["val/acc"])

    main(["predict", "--ckpt_path", str(folder), "--data.root", gratings("new", "c", seed=1)])
    assert np.mean([row["label"] == "c" for row in rows("predictions.csv")]) > 0.8

    main(["export", "--ckpt_path", str(folder), "--output", "exported"])
    images = torch.randn(3, 3, 32, 32)
    (logits,) = onnxruntime.InferenceSession("exported/model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, network(images).detach(), atol=1e-2, rtol=1e-3)


def test_solve_has_its_own_default_backbone():
    given = {"data.root": gratings("photos", each=2), "model.pretrained": False}
    assert Run(given | {"preset": "solve"}).settings["model.backbone"] == SOLVE_BACKBONE
    assert Run(given).settings["model.backbone"] == "resnet18"


def test_what_cannot_apply_is_refused(capsys):
    root = gratings("photos", each=4)
    assert "fit --model.weights" in error_of(capsys, "solve", "--data.root", root, *SMALL, "--trainer.max_epochs", 2)
    assert "closed form" in error_of(capsys, "solve", "--data.root", root, *SMALL, "--init", "rand")
    assert "classifier" in error_of(capsys, "solve", "--data.root", root, "--model", "ObjectDetector")
    assert "--format onnx" in error_of(
        capsys, "export", "--ckpt_path", solve(root), "--output", "x", "--format", "timm"
    )


@pytest.mark.parametrize("multi_depth", [True, False])
def test_fit_goes_on_with_the_backbone_head_size_and_split(multi_depth):
    first = solve(gratings("photos"), "--model.multi_depth", multi_depth, "--data.split_seed", 5)
    gratings("photos", each=1, seed=1)  # which would shift a split that is made anew
    second = go_on(first, "photos", "--trainer.max_steps", 2)
    before, after = model_of(first), ImageClassifier.load(second / "last.ckpt")
    assert held_out(first) <= held_out(second)
    assert not held_out(second) & {row["path"] for row in rows(first / "split.csv") if row["split"] == "train"}
    assert (type(after.network), after.preprocessing) == (type(before.network), before.preprocessing)
    scored = metrics(run("validate", "--ckpt_path", first, *QUIET))
    assert metrics(second)["initial"]["val/loss"] == pytest.approx(scored["val/loss"], rel=0.01, abs=1e-4)


def test_flags_win_over_the_checkpoint():
    first = solve(gratings("photos"))
    flags = (
        "--model.multi_depth",
        "false",
        "--data.image_size",
        24,
        "--data.val_fraction",
        0.1,
        "--trainer.max_epochs",
        0,
    )
    second = go_on(first, "photos", *flags)
    model = model_of(second)
    assert (type(model.network).__name__, model.preprocessing.size, len(held_out(second))) == ("ResNet", 24, 4)
    torch.testing.assert_close(model.network.conv1[0].weight, model_of(first).network.backbone.conv1[0].weight)


@pytest.mark.parametrize("multi_depth", [True, False])
def test_the_head_is_kept_by_class_name_and_solved_for_new_classes(multi_depth):
    flags = "--model.multi_depth", multi_depth, "--trainer.max_epochs", 0, "--rgc.norm_stats", "running"
    first, images = fit(gratings("old", "bcd"), *flags), torch.randn(4, 3, 32, 32)
    mixed, other = (go_on(first, gratings(names, names, seed=1), *flags) for names in ("acd", "efg"))
    assert model_of(mixed).class_names == ["b", "c", "d", "a"]
    torch.testing.assert_close(model_of(mixed)(images)[:, :3], model_of(first)(images), atol=1e-2, rtol=1e-3)
    torch.testing.assert_close(model_of(other)(images), model_of(fit("efg", *flags))(images), atol=1e-2, rtol=1e-3)


def test_a_regression_goes_on_in_the_unit_that_its_head_was_solved_in():
    paths = sorted(Path(gratings("photos")).glob("*/*"))
    for name, chosen in (("all", paths), ("half", paths[24:])):
        lines = [f"{path},{100.5 + 10 * 'abcd'.index(path.parent.name)}" for path in chosen]
        Path(f"{name}.csv").write_text("\n".join(["path,label", *lines]))
    first, images = solve("all.csv", "--data.task", "regression"), torch.randn(4, 3, 32, 32)
    second = go_on(first, "half.csv", "--data.task", "regression", "--trainer.max_epochs", 0, "--init", "model")
    assert metrics(first)["final"]["val/r2"] > 0.5
    torch.testing.assert_close(model_of(second)(images), model_of(first)(images))


def test_a_multi_depth_fit_with_layer_decay_resumes_exactly():
    flags = "--model.multi_depth", "true", "--model.layer_decay", 0.7, "--model.solve_again", "false"
    whole = fit(gratings("photos"), *flags, epochs=2)
    stop = json.dumps({"class_path": "EarlyStopping", "init_args": {"monitor": "val/acc", "stopping_threshold": 9}})
    half = fit("photos", *flags, "--trainer.callbacks", stop, epochs=2)
    assert metrics(half)["final"]["step"] < metrics(whole)["final"]["step"]
    run("fit", "--ckpt_path", half, "--trainer.callbacks", "null")
    torch.testing.assert_close(*(ImageClassifier.load(each / "last.ckpt").state_dict() for each in (half, whole)))
