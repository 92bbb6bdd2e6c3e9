import json
import shlex
from pathlib import Path

import pytest

from rgc_lightning.cli import main
from tests.compare.wandb_server import ENTITY, run_online
from tests.photos import COLOURS, SMALL, error_of, fit, metrics, photo, photos, rows, run


def config_of(logged, key):
    return json.loads(logged["config"])[key]["value"]


def panels_of(spec):
    return [panel["config"] for section in spec["panelBankConfig"]["sections"] for panel in section["panels"]]


def selected(runs, spec):
    """Return the runs that pass a saved workspace's filters."""

    def passes(logged, condition):
        section, name = condition["key"]["section"], condition["key"]["name"]
        value = config_of(logged, name.removesuffix(".value")) if section == "config" else "finished"
        wanted = condition["value"] if condition["op"] != "=" else [condition["value"]]
        return (value in wanted) != (condition["op"] == "NIN")

    conditions = spec["runSets"][0]["filters"]["filters"]
    return [logged for logged in runs.values() if all(passes(logged, each) for each in conditions)]


def test_studies_and_a_resumed_fit_log_online_and_a_workspace_shows_one_study():
    photos("data/train"), photos("data/val", each=2), photos("other")
    photo("data/val/red/mislabelled.png", COLOURS["blue"])
    common = f"{shlex.join(SMALL)} --trainer.max_epochs 1 --wandb shared"
    printed, server = run_online(
        f"compare --data.root data {common} --output study --seeds 0 1 --lrs 0.001 100",
        f"compare --data.root other {common} --output second --seeds 0 --lrs 0.001 --model.multi_depth false",
        f"fit --data.root other {common}",
        "fit --ckpt_path last --trainer.max_epochs 2",
        "dashboard --wandb shared --study study",
        "dashboard --wandb team/shared",
    )
    runs = server["runs"]
    assert server["unexpected"] == []
    assert {(logged["project"], logged["exitcode"]) for logged in runs.values()} == {("shared", 0)}
    (folder,) = Path("runs").iterdir()
    resumed = runs[metrics(folder)["id"]]["history"]
    assert {row["trainer/global_step"] for row in resumed if "val/acc" in row} == {0, 3, 6}

    one, every = (json.loads(view["spec"])["section"] for view in server["views"])
    assert [view["entityName"] for view in server["views"]] == [ENTITY, "team"]
    assert printed.splitlines()[-2].startswith(f"{server['url']}/{ENTITY}/shared?nw=")

    # The study's own runs at each arm's best rate, and none of the other study's, whose arms have the same names.
    shown = selected(runs, one)
    names = [f"{row['arm']}-lr{float(row['lr']):g}" for row in rows("study/summary.csv")]
    expected = [f"{name}-{end}" for name in names for end in ("seed0", "seed1", "summary")]
    assert (len(names), sorted(logged["displayName"] for logged in shown)) == (3, sorted(expected))
    for logged in (each for each in shown if each["jobType"] == "fit"):
        curve = metrics(Path("study/runs", logged["displayName"]))["curve"]
        sent = [row for row in logged["history"] if "val/acc" in row]
        assert [(row["trainer/global_step"], row["time/seconds"], row["val/acc"]) for row in sent] == [
            (point["step"], point["time/seconds"], point["val/acc"]) for point in curve
        ]

    plots = [panel for panel in panels_of(one) if "xAxis" in panel]
    assert {panel["xAxis"] for panel in plots if panel["metrics"] == ["val/acc"]} == {
        "trainer/global_step",
        "time/seconds",
    }
    assert {(panel["groupBy"], panel["groupArea"]) for panel in plots} == {("arm.value", "minmax")}
    used = {key for panel in panels_of(one) for name in ("metrics", "mediaKeys") for key in panel.get(name, [])}
    assert "study/verdict" in used
    assert used <= {key for logged in shown for row in logged["history"] for key in row}
    for verdict in rows("study/verdict.csv"):
        assert any(verdict["text"] in upload for upload in server["uploads"].values())

    # Without a study, every run is shown, and no group spans two studies.
    assert len(selected(runs, every)) == len(runs)
    assert [key["name"] for key in every["runSets"][0]["grouping"]] == ["study.value", "arm.value"]
    assert not any(panel.get("groupBy") not in (None, "None") for panel in panels_of(every))
    assert len({config_of(logged, "study") for logged in runs.values()}) == 3


def test_offline_a_resume_continues_its_run():
    folder = fit(photos("data"), "--wandb", "project")
    run("fit", "--ckpt_path", "last", "--trainer.max_epochs", 2)
    logs = list(folder.rglob("*.wandb"))
    assert len(logs) == 2
    assert len({log.name for log in logs}) == 1


def test_the_dashboard_names_what_it_lacks(capsys):
    assert "holds no study" in error_of(capsys, "dashboard", "--study", "missing")
    with pytest.raises(SystemExit):
        main(["dashboard"])
    assert "wandb login" in capsys.readouterr().err
