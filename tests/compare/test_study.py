import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from rgc_lightning import MultiDepthClassifier
from rgc_lightning.cli import main
from rgc_lightning.compare.arms import ARMS, Arm
from rgc_lightning.compare.measures import ACCURACY, MEASURES
from rgc_lightning.finetune import ImageClassifier
from tests.photos import COLOURS, SMALL, metrics, photo, photos, rows


def compare(root, *args):
    main(["compare", "--data.root", str(root), *SMALL, "--trainer.max_epochs", "1", "--output", "study", *args])


def compare_two(root, *args):
    """Compare only RAND and RGC, which takes a third less time."""
    compare(root, "--model.multi_depth", "false", *args)


def arms():
    return [row["arm"] for row in rows("study/summary.csv")]


@pytest.fixture
def trained(monkeypatch):
    """The learning rate and the head's multiplier of each run that a study trains, without its warm-up."""
    fits = []

    def note(self):
        if not self.trainer.fast_dev_run:
            fits.append((self.hparams.lr, self.hparams.head_lr_multiplier))

    monkeypatch.setattr(ImageClassifier, "on_train_start", note)
    return fits


def test_arms_are_paired_and_the_report_has_their_numbers(monkeypatch, capsys):
    seen = []

    def note(self, outputs, batch, index):
        if not self.trainer.fast_dev_run:
            seen.append((float(batch[0].sum()), isinstance(self.network, MultiDepthClassifier)))

    monkeypatch.setattr(ImageClassifier, "on_train_batch_end", note)
    compare(photos("<i>\"é'"), "--seeds", "[0,1]", "--arms", "probe", "--lrs", "0.01")
    (rand, rgc, multi_depth, probe), heads = torch.tensor(seen).view(2, 4, 3, 2).permute(3, 1, 0, 2).tolist()
    assert rand == rgc == multi_depth == probe
    assert [head[0][0] for head in heads] == [False, False, True, False]
    assert rgc[0] != rgc[1]
    assert capsys.readouterr().out.endswith("Report: study/report.html\n")

    summary = {row["arm"]: row for row in rows("study/summary.csv")}
    finals = [metrics(Path(f"study/runs/rand-lr0.01-seed{seed}"))["final"]["val/acc"] for seed in (0, 1)]
    assert float(summary["rand"]["final_acc"]) == pytest.approx(sum(finals) / 2)
    assert (float(summary["rgc"]["initial_acc"]), summary["rgc"]["steps_to_target"]) == (1, "0")
    passes = [
        float(rows(f"study/runs/rgc-lr0.01-seed{seed}/logs/version_0/metrics.csv")[0]["rgc/seconds"]) for seed in (0, 1)
    ]
    assert float(summary["rgc"]["seconds_to_target"]) >= sum(passes) / 2
    assert len(rows("study/curves.csv")) == 4 * 2 * 2
    page = Path("study/report.html").read_text()
    assert [row["arm"] for row in rows("study/verdict.csv") if row["text"] in page] == ["rgc", "multi_depth", "probe"]
    assert "&lt;i&gt;&#34;é&#39;" in page
    assert not [part for part in ("<i>", "<script", "<link", 'src="http') if part in page]
    assert not list(Path().rglob("wandb"))


def test_each_arm_tries_three_settings_and_goes_on_with_its_best(trained):
    compare(photos("data"), "--seeds", "0", "1")
    default = trained[0][0]
    rand = [(default, 10), (default / 2, 100), (default / 4, 30)]
    rgc = [(default, 1), (default / 4, 2), (default / 2, 20)]
    assert trained[:9] == [*rand, *rgc, (default, 1), (default / 2, 2), (default / 4, 4)]
    for arm, later in zip(("rand", "rgc", "multi_depth"), trained[9:], strict=True):
        tried = [row for row in rows("study/trials.csv") if row["arm"] == arm]
        (chosen,) = (row for row in tried if row["chosen"] == "1")
        assert float(chosen["final_acc"]) == max(float(row["final_acc"]) for row in tried)
        assert later == (float(chosen["lr"]), float(chosen["head_lr_multiplier"] or 1))


@pytest.mark.parametrize(
    ("flags", "lrs", "multipliers"),
    [
        ("--model.lr 0.02", 1, 6),
        ("--model.head_lr_multiplier 7", 3, 1),
        ("--model.lr 0.02 --model.head_lr_multiplier 7", 1, 1),
    ],
)
def test_what_the_user_fixes_is_not_tuned(flags, lrs, multipliers, trained):
    compare_two(photos("data", each=5), "--seeds", "0", *flags.split())
    rates, heads = map(set, zip(*trained, strict=True))
    assert (len(rates), len(heads), len(trained)) == (lrs, multipliers, 2 if lrs == multipliers else 6)
    assert (rates == {0.02}, heads == {7}) == ("--model.lr" in flags, "multiplier" in flags)


def test_an_interrupted_study_goes_on_with_the_arms_that_it_began_with(trained, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(ImageClassifier, "on_train_end", lambda self: 1 / (5 - len(trained)))
        with pytest.raises(SystemExit):
            compare_two(photos("data"), "--seeds", "0", "1", "--lrs", "0.001", "1000", "--arms", "probe")
    monkeypatch.setitem(ARMS, "rand", Arm("RAND", {"init": "rand"}, [(1, 3)]))  # as a later release might
    compare("data")
    assert len(trained) == 3 * 3 + 1  # two rates and a second seed for each arm, and the run that was cut
    assert {multiplier for _, multiplier in trained} == {1, 10}
    assert [(row["arm"], row["seeds"]) for row in rows("study/summary.csv")] == [
        (a, "2") for a in ("rand", "rgc", "probe")
    ]
    assert rows("study/summary.csv")[1]["lr"] == "0.001"

    def refusal(*args):
        with pytest.raises(SystemExit):
            compare("data", *args)
        return capsys.readouterr().err

    assert "other data settings (data.batch_size=8)" in refusal("--data.batch_size", "4")
    assert "model.head_lr_multiplier=None" in refusal("--model.head_lr_multiplier", "4")
    photo("data/red/new.png")
    assert "with other data." in refusal()


@pytest.mark.parametrize(
    ("flags", "says"),
    [("--model.multi_depth true", ""), ("--rgc.calibration pretrained", "leaves out the multi-depth arm")],
)
def test_there_is_no_multi_depth_arm_if_the_settings_rule_it_out(flags, says, capsys):
    save_file(timm.create_model("test_resnet").state_dict(), weights := "weights.safetensors")  # for the reference head
    compare(photos("data", each=5), "--seeds", "0", "--lrs", "0.01", "--model.weights", weights, *flags.split())
    assert arms() == ["rand", "rgc"]
    assert says in capsys.readouterr().out


def test_a_study_of_two_arms_gains_the_third_only_when_asked():
    compare_two(photos("data", each=5), "--seeds", "0", "--lrs", "0.01")
    compare("data")
    assert arms() == ["rand", "rgc"]
    compare("data", "--arms", "multi_depth")
    assert arms() == ["rand", "rgc", "multi_depth"]


def test_a_setting_that_a_study_did_not_know_counts_as_its_default(capsys):
    compare_two(photos("data", each=5), "--seeds", "0", "--lrs", "0.01")
    record = json.loads(Path("study/study.json").read_text())
    del record["settings"]["model.mixup"]
    Path("study/study.json").write_text(json.dumps(record))
    compare("data")
    with pytest.raises(SystemExit):
        compare("data", "--model.mixup", "0.2")
    assert "model.mixup=0.0" in capsys.readouterr().err


def test_the_verdict_rests_on_each_images_result():
    photos("data/train"), photos("data/val", each=2)
    photo("data/val/red/mislabelled.png", COLOURS["blue"])
    compare_two("data", "--seeds", "0", "1", "--lrs", "0.001")
    assert json.loads(Path("study/runs/rgc-lr0.001-seed1/image_scores.json").read_text()) == [1, 1, 1, 1, 0, 1, 1]
    (verdict,), (rand, rgc) = rows("study/verdict.csv"), rows("study/summary.csv")
    assert float(verdict["lead"]) == pytest.approx(float(rgc["final_acc"]) - float(rand["final_acc"]))
    assert float(verdict["lead_low"]) < 0 < float(verdict["lead_high"])
    assert verdict["text"].startswith("The data cannot tell")


def test_a_new_arm_and_a_measure_where_lower_is_better_are_only_data(monkeypatch):
    monkeypatch.setitem(ARMS, "frozen", Arm("Frozen", {"init": "rgc", "model.freeze_bn": True}, [(1, None)]))
    loss = ACCURACY._replace(score="val/loss", noun="loss", arms=("rand", "rgc", "frozen"), sign=-1, is_share=False)
    monkeypatch.setitem(MEASURES, "val/acc", loss)
    compare(photos("data"), "--seeds", "0", "--lrs", "0.3", "0.001")
    for row in rows("study/summary.csv"):
        tried = [float(each["final_loss"]) for each in rows("study/trials.csv") if each["arm"] == row["arm"]]
        assert float(row["final_loss"]) == min(tried) < max(tried)
    assert [row["arm"] for row in rows("study/verdict.csv")] == ["rgc", "frozen"]


def test_the_demo_runs_on_the_bundled_sample(capsys):
    short = ["--data.batch_size", "250", "--trainer.max_epochs", "0", "--seeds", "0", "--lrs", "0.001"]
    main(["demo", *SMALL, *short, "--output", "demo"])
    rand, rgc, multi_depth = (float(row["initial_acc"]) for row in rows("demo/summary.csv"))
    assert rand < 0.2 < 0.4 < rgc < multi_depth
    assert "train: 1,000 images in 10 classes" in capsys.readouterr().out
