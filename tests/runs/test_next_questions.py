"""What `solve` answers beside the head: which backbone, which labels are wrong, and what to do with more photos."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from rgc_lightning.cli import main
from rgc_lightning.finetune import ImageClassifier, features, ranking, solve_only
from rgc_lightning.images.decode import Decoder
from tests.photos import SMALL, error_of, fit, metrics, photos, rows, run
from tests.runs.test_solve import QUIET, go_on, held_out, model_of, solve
from tests.textures import gratings


@pytest.fixture
def seen(monkeypatch):
    """Count the images that each backbone is run on, apart from the one that traces it."""
    counts, create = Counter(), timm.create_model

    def create_counted(name, **arguments):
        model = create(name, **arguments)

        def count(layer, inputs):
            images = inputs[0]
            counts[name] += 0 if images.is_meta or images.shape[-1] != 32 else len(images)

        next(each for each in model.modules() if isinstance(each, torch.nn.Conv2d)).register_forward_pre_hook(count)
        return model

    monkeypatch.setattr(timm, "create_model", create_counted)
    return counts


def relabel(root, moves):
    moved = []
    for old, new in moves:
        path = sorted(Path(root, old).iterdir())[0]
        moved.append(f"{new}/{path.name}")
        path.rename(Path(root, moved[-1]))
    return moved


def table(name, label_of):
    lines = [f"{path},{label_of(path)}" for path in sorted(Path("photos").glob("*/*"))]
    Path(name).write_text("\n".join(["path,label", *lines]))
    return name


def trained_on(folder, root):
    return {Path(root, row["path"]).read_bytes() for row in rows(folder / "split.csv") if row["split"] == "train"}


def validated_on(folder, root):
    return {Path(root, path).read_bytes() for path in held_out(folder)}


def rename_all(root):
    for path in list(Path(root).glob("*/*")):
        path.rename(path.with_name(f"renamed-{path.name[::-1]}.png"))


@pytest.mark.parametrize(
    "flags", [(), ("--model.mixup", 0.2), ("--model.multi_depth", "false"), ("--data.cache_gb", 0)], ids=str
)
def test_wrong_labels_come_first_with_the_right_one_suggested(flags):
    moved = relabel(photos("photos", each=14), [("red", "green"), ("green", "blue"), ("blue", "red")])
    before = sorted(Path("photos").glob("*/*"))
    suspects = rows(solve("photos", *flags) / "suspects.csv")
    assert {row["path"] for row in suspects[:3]} == set(moved)
    assert all(Path(row["path"]).name.startswith(row["suggested"]) for row in suspects[:3])
    chances = [float(row["probability"]) for row in suspects]
    assert chances == sorted(chances, reverse=True)
    assert chances[2] > 0.5 > chances[3]
    assert len(suspects) == len(before)  # the validation images too
    assert sorted(Path("photos").glob("*/*")) == before


def test_copies_do_not_vouch_for_each_other_and_a_lone_image_is_no_suspect():
    (wrong,) = relabel(gratings("photos"), ["ab"])
    copies = [shutil.copy(f"photos/{wrong}", f"photos/b/copy{number}.png") for number in range(3)]
    gratings("photos", "e", each=1)
    suspects = rows(solve("photos") / "suspects.csv")
    assert {f"photos/{row['path']}" for row in suspects[:4]} == {f"photos/{wrong}", *copies}
    assert "e" not in {row["label"] for row in suspects}


@pytest.mark.parametrize(
    ("task", "labels", "wrong", "score"),
    [
        ("multilabel", {"a": "x", "b": "x;y", "c": "y", "d": "z"}, "y;z", "map"),
        ("regression", {"a": 1.5, "b": 2.5, "c": 3.5, "d": 4.5}, 15000.5, "r2"),
    ],
)
def test_several_labels_and_numbers_are_ranked_and_checked(task, labels, wrong, score):
    culprit = sorted(Path(gratings("photos", each=20), "a").iterdir())[3]
    root = table("labels.csv", lambda path: wrong if path == culprit else labels[path.parent.name])
    folder = solve(root, "--data.task", task, "--backbones", "test_resnet", "test_convnext")
    first = rows(folder / "suspects.csv")[0]
    assert Path(first["path"]) == culprit
    assert first["suggested"] == "x" if task == "multilabel" else abs(float(first["suggested"]) - 1.5) < 1.5
    assert [float(row["standard_error"]) > 0 and float(row[score]) < 1 for row in rows(folder / "ranking.csv")] == [
        1,
        1,
    ]


def test_solving_again_runs_the_backbone_on_new_images_only_and_gives_the_same_head(seen):
    solve(gratings("photos"))
    assert seen.pop("test_resnet") == 48
    relabel("photos", ["ab"]), rename_all("photos"), gratings("photos", each=1, seed=1)
    again = solve("photos")
    assert seen.pop("test_resnet") == 4
    afresh, images = solve("photos", "--data.cache_dir", "empty"), torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(model_of(again)(images), model_of(afresh)(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("multi_depth", [True, False])
def test_the_head_from_features_is_the_head_from_images(multi_depth):
    flags = "--model.multi_depth", multi_depth
    from_images = fit(gratings("photos"), *flags, "--rgc.norm_stats", "running", epochs=0)
    from_features, images = solve("photos", *flags), torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(model_of(from_features)(images), model_of(from_images)(images), atol=1e-2, rtol=1e-3)
    assert metrics(from_features)["final"]["val/loss"] == pytest.approx(metrics(from_images)["final"]["val/loss"], 0.01)


@pytest.mark.parametrize(
    "flags", [("--seed_everything", 1), ("--trainer.precision", "bf16-mixed"), ("--data.squash", "true")], ids=str
)
def test_other_weights_precision_or_preprocessing_get_their_own_features(seen, flags):
    solve(gratings("photos")), solve("photos", *flags)
    assert seen["test_resnet"] == 2 * 48


def test_a_damaged_cache_is_computed_again_and_the_limit_holds(seen):
    solve(gratings("photos"), "--data.cache_dir", "kept")
    (file,) = Path("kept").glob("*.features")
    limit = 1.05 * sum(each.stat().st_size for each in Path("kept").iterdir())
    file.write_bytes(file.read_bytes()[:-100])
    for seed in (0, 1):
        solve("photos", "--data.cache_dir", "kept", "--data.cache_gb", limit / 1e9, "--seed_everything", seed)
        assert sum(each.stat().st_size for each in Path("kept").iterdir()) <= limit
    assert seen["test_resnet"] == 3 * 48


def test_an_interrupted_pass_is_not_lost(seen, monkeypatch):
    gratings("photos")
    with monkeypatch.context() as patch:
        whole = features.Features._run
        patch.setattr(features.Features, "_run", lambda *args: whole(*args) if seen["test_resnet"] < 16 else 1 / 0)
        with pytest.raises(SystemExit):
            solve("photos")
    solve("photos")
    assert seen["test_resnet"] == 48


@pytest.mark.parametrize("flags", [(), ("--rgc.max_samples", "null")], ids=str)
def test_a_set_beyond_the_memory_limit_is_checked_in_part(monkeypatch, capsys, flags):
    monkeypatch.setattr(solve_only, "most_rows", lambda width: 24)
    folder = solve(gratings("photos"), *flags)
    assert len(rows(folder / "suspects.csv")) == 24 + 8
    assert "covers the 32 images" in capsys.readouterr().out
    assert metrics(folder)["final"]["val/acc"] > 0.8


def test_backbones_are_ranked_on_one_decoding_and_the_best_is_kept(seen, monkeypatch):
    decoded, decode = Counter(), Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda self, path: decoded.update([path]) or decode(self, path))
    folder = solve(gratings("photos"), "--backbones", "test_vit", "no_such_net", "test_resnet")
    best, second, skipped = rows(folder / "ranking.csv")
    assert [row["backbone"] for row in (best, second, skipped)] == ["test_resnet", "test_vit", "no_such_net"]
    assert float(best["accuracy"]) > float(second["accuracy"])
    assert "no backbone" in skipped["note"]
    accuracy = float(second["accuracy"])
    assert float(second["standard_error"]) == pytest.approx((accuracy * (1 - accuracy) / 39) ** 0.5, abs=1e-6)
    assert int(best["parameters"]) == sum(map(torch.numel, model_of(folder).network.backbone.parameters()))
    assert (best["licence"], float(best["images_per_second"]) > 0) == ("apache-2.0", True)
    assert (max(decoded.values()), seen["test_resnet"]) == (1, 48)
    scored = metrics(run("validate", "--ckpt_path", folder, *QUIET))
    assert scored["val/loss"] == pytest.approx(metrics(folder)["final"]["val/loss"], rel=0.01, abs=1e-4)
    assert model_of(go_on(folder, "photos", "--trainer.max_steps", 1)).preprocessing == model_of(folder).preprocessing


def test_a_clear_loser_is_dropped_on_a_part_of_the_data(seen, monkeypatch):
    monkeypatch.setattr(ranking, "_FEWEST_IMAGES", 40)
    embed = timm.layers.PatchEmbed.forward
    monkeypatch.setattr(timm.layers.PatchEmbed, "forward", lambda self, images: embed(self, 0 * images))  # a blind ViT
    best, loser = rows(solve(gratings("photos", each=30), "--backbones", "test_vit", "test_resnet") / "ranking.csv")
    assert (best["images"], loser["images"], seen["test_vit"] < 50) == ("96", "40", True)
    assert loser["note"].startswith("dropped")


def test_copies_do_not_flatter_the_ranking():
    photos("photos", each=12, colours=dict.fromkeys("abc", (128, 128, 128)))  # nothing tells these classes apart
    for number, path in enumerate(sorted(Path("photos").glob("*/*"))):
        content = Path(gratings(f"noise{number}", "a", each=1, seed=number)).glob("*/*")
        shutil.copy(next(content), path), shutil.copy(path, path.with_stem(f"copy-{path.stem}"))
    (row,) = rows(solve("photos", "--backbones", "test_resnet") / "ranking.csv")
    assert float(row["accuracy"]) < 0.6


def test_backbones_that_cannot_apply_are_refused(capsys):
    given = "--data.root", gratings("photos", each=4), *SMALL, "--backbones"
    assert "None of the backbones" in error_of(capsys, "solve", *given, "no_such_net")
    assert "is for `solve`" in error_of(capsys, "fit", *given, "auto")
    assert "one device" in error_of(capsys, "solve", *given, "auto", "--trainer.devices", 2)
    assert all(timm.get_pretrained_cfg(name).license == "apache-2.0" for name in ranking.SHORT_LIST)


def test_the_split_is_kept_through_renames_and_a_new_class_is_validated_too():
    first = solve(gratings("photos", "abc"))
    validated = validated_on(first, "photos")
    rename_all("photos"), gratings("photos", "d"), Path("photos").rename("moved")
    second = run("solve", "--data.root", "moved", "--model.weights", first / "best.ckpt", *QUIET)
    assert validated < validated_on(second, "moved")
    assert Counter(path[0] for path in held_out(second)) == dict.fromkeys("abcd", 2)
    assert metrics(second)["final"]["val/acc"] > 0.8


@pytest.mark.parametrize("change", ["seed", "subset", "stated", "chain"])
def test_no_image_that_the_weights_were_trained_on_is_validated_on(change):
    first = solve(gratings("photos"))
    trained, root, flags = trained_on(first, "photos"), "photos", ()
    if change == "seed":
        flags = "--data.split_seed", 3, "--data.val_fraction", 0.5
    elif change == "subset":
        root = gratings(shutil.copytree("photos/a", "part/a").rpartition("/")[0], seed=1, each=3)
    elif change == "stated":
        root = "stated"
        shutil.copytree("photos", "stated/val"), gratings("stated/train", seed=1)
    else:
        first = go_on(first, gratings("other", seed=1), "--trainer.max_steps", 1)
    second = go_on(first, root, *flags, "--trainer.max_steps", 1)
    assert validated_on(second, root)
    assert validated_on(second, root).isdisjoint(trained)
    scored = run("validate", "--ckpt_path", second, *QUIET)
    assert {row["path"] for row in rows(scored / "predictions.csv")} == held_out(second)


def test_solve_keeps_a_class_that_the_new_data_lacks_but_not_one_that_was_renamed():
    first = solve(gratings("photos", "abc"))
    weights = "--model.weights", first / "best.ckpt"
    grown = run("solve", "--data.root", gratings("week2", "bcd", seed=1), *weights, *QUIET)
    assert model_of(grown).class_names == list("abcd")
    assert metrics(run("test", "--ckpt_path", grown, "--data.root", gratings("all", seed=2), *QUIET))["test/acc"] > 0.85
    Path("photos/a").rename("photos/z")
    assert model_of(run("solve", "--data.root", "photos", *weights, *QUIET)).class_names == list("bcz")


def test_two_ranks_share_the_pass_and_find_the_same_suspects():
    relabel(gratings("photos"), ["ab"])
    command = [
        sys.executable,
        "-m",
        "rgc_lightning",
        "solve",
        "--data.root",
        "photos",
        *SMALL,
        "--trainer.devices",
        "2",
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(features.__file__).parents[2])}
    subprocess.run([*command, "--data.cache_dir", "shared"], check=True, timeout=600, env=environment)
    (together,) = Path("runs").iterdir()
    alone = solve("photos")
    assert rows(together / "suspects.csv")[0]["path"] == rows(alone / "suspects.csv")[0]["path"]
    assert len(rows(together / "suspects.csv")) == 48
    assert len(list(Path("shared").glob("*.features"))) == 1


def solve_from(folder, root, *args):
    return run("solve", "--data.root", root, "--model.weights", folder / "best.ckpt", *QUIET, *args)


def test_a_class_is_never_lost_to_another_kind_of_head(capsys):
    plain, week2 = fit(gratings("photos", "abc"), epochs=0), gratings("week2", "bcd", seed=1)
    flags = "--data.root", week2, "--model.weights", plain / "best.ckpt", *QUIET
    assert "own head knows 'a'" in error_of(capsys, "solve", *flags)
    images, kept = torch.randn(4, 3, 32, 32), solve_from(plain, week2, "--model.multi_depth", "false")
    torch.testing.assert_close(model_of(kept)(images)[:, :3], model_of(plain)(images))


def test_each_missing_class_is_judged_by_its_own_images():
    first = solve(gratings(gratings("photos", "abc", each=20), "d", each=3))
    shutil.rmtree("photos/d"), Path("photos/a").rename("photos/z")
    for path in sorted(Path("photos").glob("*/*"))[::5]:
        path.unlink()
    assert model_of(solve_from(first, "photos")).class_names == list("bcdz")


def test_files_that_were_saved_again_keep_their_side_of_the_split():
    first = solve(gratings("photos"))
    for path in Path("photos").glob("*/*"):
        (target := Path("small", *path.parts[1:]).with_suffix(".jpg")).parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((30, 30)).save(target)
    assert {path.replace(".jpg", ".png") for path in held_out(solve_from(first, "small"))} == held_out(first)


def test_a_new_table_is_read_by_the_columns_and_task_of_the_old(capsys):
    for name, seed in (("v1", 0), ("v2", 1)):
        paths = sorted(Path(gratings(name, seed=seed)).glob("*/*"))
        lines = [f"{path},wrong,{path.parent.name},{name}-{number % 6}" for number, path in enumerate(paths)]
        Path(f"{name}.csv").write_text("\n".join(["path,label,fixed,donor", *lines]))
    columns = "--data.label_column", "fixed", "--data.group_column", "donor"
    split = rows(solve_from(solve("v1.csv", *columns), "v2.csv") / "split.csv")
    assert {row["label"] for row in split} == set("abcd")
    assert len({(row["group"], row["split"]) for row in split}) == 6
    tags = solve("v1.csv", *columns, "--data.task", "multilabel")
    assert "--data.task" in error_of(capsys, "solve", "--data.root", "v2.csv", "--model.weights", tags / "best.ckpt")


def test_labels_that_the_backbone_was_tuned_on_are_not_called_right(capsys):
    solved = solve(gratings("photos"))
    assert len(rows(solve_from(solved, "photos") / "suspects.csv")) == 48
    tuned = go_on(solved, "photos", "--trainer.max_steps", 2)
    shutil.copy(tuned / "last.ckpt", tuned / "best.ckpt")
    again = solve_from(solve_from(tuned, "photos"), "photos")
    assert {row["path"] for row in rows(again / "suspects.csv")} == held_out(solved)
    assert "fine-tuned on 40 of these images" in capsys.readouterr().out


def test_a_subclass_has_features_of_its_own(seen):
    class Other(ImageClassifier): ...

    main(["solve", "--data.root", gratings("photos"), *SMALL], model_class=Other)
    seen.clear(), solve("photos")
    assert seen["test_resnet"] == 48


def test_a_full_disk_does_not_cost_the_solve(monkeypatch, capsys):
    monkeypatch.setattr("numpy.save", lambda *args: Path("no/such").touch())
    assert (solve(gratings("photos")) / "report.html").exists()
    assert "could not be cached" in capsys.readouterr().out
