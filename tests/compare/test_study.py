import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rgc_lightning.cli import main
from rgc_lightning.compare.dashboard import build_workspace
from rgc_lightning.compare.results import ArmRuns, summarise, verdict
from rgc_lightning.finetune import ImageClassifier
from tests.photos import COLOURS, SMALL, fit, metrics, photo, photos, rows, run


def compare(root, *args):
    main(["compare", "--data.root", str(root), *SMALL, "--trainer.max_epochs", "1", "--output", "study", *args])


def arm(name, *accuracies):
    curves = [
        [{"step": 10 * at, "time/seconds": 1.0 + at, "val/acc": acc} for at, acc in enumerate(each)]
        for each in accuracies
    ]
    return ArmRuns(name, None, dict(enumerate(curves)))


def test_arms_are_paired_and_the_report_has_their_numbers(monkeypatch, capsys):
    seen, step = [], ImageClassifier.training_step

    def watched(self, batch, batch_idx):
        if "log" not in vars(self):  # which the feature pass patches
            seen.append(float(batch[0].sum()))
        return step(self, batch, batch_idx)

    monkeypatch.setattr(ImageClassifier, "training_step", watched)
    compare(photos("<i>\"é'"), "--seeds", "[0,1]", "--arms", "probe")
    rand, rgc, probe = torch.tensor(seen[1:]).view(3, 2, 3).tolist()
    assert rand == rgc == probe
    assert rgc[0] != rgc[1]
    assert capsys.readouterr().out.endswith("Report: study/report.html\n")

    summary = {row["arm"]: row for row in rows("study/summary.csv")}
    finals = [metrics(Path(f"study/runs/rand-seed{seed}"))["final"]["val/acc"] for seed in (0, 1)]
    assert float(summary["rand"]["final_acc"]) == pytest.approx(sum(finals) / 2)
    assert (float(summary["rgc"]["initial_acc"]), summary["rgc"]["steps_to_target"]) == (1, "0")
    passes = [float(rows(f"study/runs/rgc-seed{seed}/logs/version_0/metrics.csv")[0]["rgc/seconds"]) for seed in (0, 1)]
    assert float(summary["rgc"]["seconds_to_target"]) >= sum(passes) / 2
    assert len(rows("study/curves.csv")) == 3 * 2 * 2
    page = Path("study/report.html").read_text()
    assert "&lt;i&gt;&#34;é&#39;" in page
    assert not [part for part in ("<i>", "<script", "<link", 'src="http') if part in page]
    assert not list(Path().rglob("wandb"))


def test_rates_are_tuned_alike_and_an_interrupted_study_goes_on(monkeypatch, capsys):
    options, fits = ["--seeds", "0", "1", "--lrs", "0.001", "1000"], []

    def count(self):
        fits.append(self.hparams.lr)
        if len(fits) == 6:
            raise OSError("power cut")

    monkeypatch.setattr(ImageClassifier, "on_train_end", count)
    with pytest.raises(SystemExit):
        compare(photos("data"), *options)
    compare("data", *options)
    assert len(fits) == 6 + 1 + 2  # two rates and a second seed for each arm, the run that was cut, two warm-ups
    assert rows("study/summary.csv")[1]["lr"] == "0.001"
    with pytest.raises(SystemExit):
        compare("data", *options, "--data.batch_size", "4")
    assert "other data settings" in capsys.readouterr().err


def test_the_verdict_says_no_when_it_is_no():
    rand = arm("rand", [0.1, 0.5, 0.7, 0.80], [0.1, 0.5, 0.7, 0.82])
    behind = summarise([rand, arm("rgc", [0.6, 0.7, 0.7, 0.70], [0.6, 0.7, 0.7, 0.71])])
    assert behind[1].steps_to_target is None
    assert "10.5 points behind RAND. It never reaches" in verdict(behind)
    level = summarise([rand, arm("rgc", [0.6, 0.81, 0.8, 0.80], [0.6, 0.81, 0.8, 0.83])])
    assert (level[1].steps_to_target, level[1].seconds_to_target) == (10, 2)
    assert "within the noise between seeds. It reaches RAND's final accuracy 2.0x as fast" in verdict(level)


def test_the_demo_runs_on_the_bundled_sample(capsys):
    main(["demo", *SMALL, "--data.batch_size", "250", "--trainer.max_epochs", "0", "--seeds", "0", "--output", "demo"])
    rand, rgc = (float(row["initial_acc"]) for row in rows("demo/summary.csv"))
    assert rand < 0.2 < 0.4 < rgc
    assert "train: 1,000 images in 10 classes" in capsys.readouterr().out


def leet(*args):
    return json.loads(subprocess.check_output([Path(sys.executable).with_name("wandb"), "leet", *map(str, args)]))


def test_every_key_of_the_dashboard_is_logged_by_an_offline_study():
    root = photos("data/train").parent
    photos("data/val", each=2)
    photo("data/val/red/mislabelled.png", COLOURS["blue"])
    compare(root, "--seeds", "0", "--wandb")
    runs = [leet("summary", path) for path in Path("study").rglob("*.wandb")]
    assert sorted(each["config"]["arm"] for each in runs) == ["rand", "rand", "rgc", "rgc"]

    workspace = build_workspace("someone", "project")
    used = set()
    for panel in (panel for section in workspace.sections for panel in section.panels):
        keys = [
            getattr(panel, "x", None),
            *(key for name in ("y", "metrics", "media_keys") for key in getattr(panel, name, [])),
        ]
        used |= {getattr(key, "name", key) for key in keys if key}
    assert len(used) > 10
    assert used | {"report/confusion_matrix_table"} <= {key for each in runs for key in each["summary"]}
    assert "val/acc" in workspace._to_model().model_dump_json()

    for axis in ("trainer/global_step", "time/seconds"):
        history = leet("history", "study/runs/rgc-seed0/wandb", "--keys", "val/acc", "--x-axis", axis)
        assert [(axis in row, row["val/acc"] > 0.5) for row in history["rows"]] == [(True, True)] * 2
        assert history["rows"][0][axis] < history["rows"][1][axis]


def test_a_resume_continues_its_wandb_run():
    folder = fit(photos("data"), "--wandb", "project")
    run("fit", "--ckpt_path", "last", "--trainer.max_epochs", 2)
    logs = list(folder.rglob("*.wandb"))
    assert len(logs) == 2
    assert len({log.name for log in logs}) == 1


def test_the_dashboard_without_a_login_says_so(capsys):
    with pytest.raises(SystemExit):
        main(["dashboard"])
    assert "wandb login" in capsys.readouterr().err
