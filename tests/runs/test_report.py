"""report.html, and the lines that end a run."""

import re
import shlex
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, confusion_matrix, r2_score

from rgc_lightning.finetune.confusions import matrices
from rgc_lightning.output.charts import Axis
from rgc_lightning.output.spreadsheet import write_csv
from rgc_lightning.runs import report
from tests.photos import COLOURS, SMALL, fit, main, metrics, photo, photos, rows, run
from tests.tables import measured, tagged

QUIET = SMALL[-6:]
MARKUP = '=<i>"a"&amp;{{b}}\''


class Page(HTMLParser):
    """The text, the tags and each table's cells."""

    def __init__(self, folder):
        super().__init__()
        self.text, self.tags, self.tables, self._in_cell = "", [], [], False
        self.feed((folder / "report.html").read_text(encoding="utf-8").partition("</style>")[2])
        self.text = " ".join(self.text.split())
        self.pictures = [attributes["alt"] for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("th", "td"):
            self.tables[-1][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.tables[-1][-1][-1] += data


class Ruin(Callback):
    """Leaves a model that calls everything its first class."""

    def on_train_batch_end(self, trainer, module, *_):
        with torch.no_grad():
            module.network.get_classifier().bias[0] = 1e4


RUINED = ["--trainer.callbacks+", f"{__name__}.Ruin", "--model.solve_again", "false"]


def with_a_wrong_label(root="photos"):
    photos(f"{root}/train"), photos(f"{root}/val", each=4)
    photo(f"{root}/val/red/really_blue.png", COLOURS["blue"])
    return root


def test_a_fit_describes_its_best_checkpoint_and_not_its_last_step(capsys):
    folder = fit(with_a_wrong_label(), *RUINED)
    out, page = capsys.readouterr().out, Page(folder)
    checked = rows(run("validate", "--ckpt_path", folder / "best.ckpt", *QUIET) / "predictions.csv")
    wrong = [row["path"] for row in checked if row["label"] != row["predicted"]]
    assert metrics(folder)["final"]["val/acc"] < 0.4 < 1 - len(wrong) / 13 < 1

    low, high = binomtest(13 - len(wrong), 13).proportion_ci(method="wilson")
    for text in (page.text, out):
        assert re.search(f"Validation accuracy:? {1 - len(wrong) / 13:.1%}", text)
        assert f"95% interval {low:.1%} to {high:.1%}, on 13 images" in text
        assert "best.ckpt, from step 0 of 4" in text
        assert "After the last step: 30.8%" in text
    assert sorted(page.pictures) == sorted(wrong)
    expected = confusion_matrix(*([row[column] for row in checked] for column in ("label", "predicted")))
    assert [[int(cell or 0) for cell in row[1:]] for row in page.tables[0][1:]] == expected.tolist()
    assert f"red {expected[2, 2] / 5:.0%} of 5" in page.text
    circles = [attributes for tag, attributes in page.tags if tag == "circle"]
    assert circles[2] == circles[0] | {"class": "marked", "r": "6"} != circles[1] | {"class": "marked", "r": "6"}


def test_a_resumed_fit_says_when_it_describes_the_last_checkpoint():
    folder = fit(with_a_wrong_label(), *RUINED)
    text = Page(run("fit", "--ckpt_path", folder, "--trainer.max_epochs", 2)).text
    assert "Validation accuracy 30.8%" in text
    assert "9 of 13 images are wrong" in text
    best = metrics(folder)["initial"]["val/acc"]
    assert f"last.ckpt, after step 8. best.ckpt is from step 0, and scored {best:.1%}" in text


def test_suspects_and_the_ranking_are_shown_and_text_stays_text(monkeypatch, capsys):
    root, finish = photos("photos", colours={MARKUP: COLOURS["red"], "blue": COLOURS["blue"]}), report.finish
    paths = [f"{MARKUP}/{MARKUP}{number}.png" for number in range(3)] + ["blue/deleted.png"]

    def finish_with_files(run, results):
        suspects = [(path, MARKUP, "blue", 0.9 - index / 10) for index, path in enumerate(paths)]
        suspects.insert(1, ("blue/blue0.png", "blue", "blue", 0.85))  # with nothing else to suggest
        write_csv(run.folder / "suspects.csv", ["path", "label", "suggested", "probability"], suspects)
        write_csv(run.folder / "ranking.csv", ["backbone", "parameters", "accuracy"], [(MARKUP, 12345, 0.912345)])
        return finish(run, results)

    monkeypatch.setattr(report, "finish", finish_with_files)
    page, out = Page(run("solve", "--data.root", root, *SMALL)), capsys.readouterr().out
    assert page.pictures[:4] == paths
    assert f"labelled {MARKUP} looks like blue 90% likely to be wrong" in page.text
    assert page.tables[0][1] == [MARKUP, "12,345", "0.9123"]
    assert MARKUP in page.tables[1][0]
    assert not {"i", "script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert all(source.startswith("data:") for source in sources)
    assert len(sources[0]) > len(sources[3])  # the file that is gone is one grey pixel
    assert [repr(path) in out for path in paths] == [True, True, True, False]


def test_a_solve_shows_the_wrong_label_that_it_finds_and_its_ranking(capsys):
    root = with_a_wrong_label()
    page = Page(run("solve", "--data.root", root, *SMALL[2:], "--backbones", "test_resnet", "test_convnext"))
    assert page.pictures[0] == "val/red/really_blue.png"
    assert "'val/red/really_blue.png' is labelled 'red', and looks like 'blue'" in capsys.readouterr().out
    assert {row[0] for row in page.tables[0]} == {"backbone", "test_resnet", "test_convnext"}


def test_a_run_with_no_validation_images_has_a_page():
    page = Page(run("solve", "--data.root", photos("photos"), *SMALL, "--data.val_fraction", 0))
    assert "no validation score" in page.text


def test_a_test_says_when_the_validation_images_stand_in():
    folder = fit(photos("photos"), epochs=0)
    text = Page(run("test", "--ckpt_path", folder, *QUIET)).text
    assert "Test accuracy" in text
    assert "these are the validation images" in text
    assert str(folder / "best.ckpt") in text


def test_a_multilabel_page_counts_each_labels_errors():
    folder = fit(tagged(), epochs=0)
    page, table = Page(folder), rows(run("validate", "--ckpt_path", folder, *QUIET) / "predictions.csv")
    assert re.search(rf"mAP {metrics(folder)['final']['val/map']:.1%} 95% interval", page.text)
    shown = {name: cells for name, *cells in page.tables[0][1:]}
    assert shown["rare"][0] == ""
    for name in ("red", "green", "blue"):
        has, said = ([name in row[column].split("|") for row in table] for column in ("label", "predicted"))
        _, false, missed, found = confusion_matrix(has, said).ravel()
        assert shown[name][3:] == [str(found), str(missed), str(false)]
        chances = [float(row[f"probability_{name}"]) for row in table]
        assert shown[name][0] == f"{average_precision_score(has, chances):.0%}"


def test_a_regression_page_plots_each_image_for_each_target():
    folder = fit(measured(1e-9, header="redness,blueness"), "--data.label_column", "[redness,blueness]", epochs=0)
    page, table = Page(folder), rows(run("validate", "--ckpt_path", folder, *QUIET) / "predictions.csv")
    low, high = map(float, re.search(r"interval (\S+) to (\S+),", page.text).groups())
    assert low < metrics(folder)["final"]["val/r2"] < high <= 1
    assert sum(tag == "circle" for tag, _ in page.tags) == 2 * len(table)
    for name, _, r2 in page.tables[0][1:]:
        columns = ([float(row[f"{kind}_{name}"]) for row in table] for kind in ("true", "predicted"))
        assert float(r2) == pytest.approx(r2_score(*columns), abs=1e-3)


def test_a_solve_ends_with_commands_that_run_and_gives_no_advice_on_training(capsys):
    root = with_a_wrong_label("my photos")
    photos(f"{root}/test", each=1), photos("NEW_IMAGES", each=1)
    main(["solve", "--data.root", root, *SMALL, "--trainer.default_root_dir", "my runs"])
    out, err = capsys.readouterr()
    assert not re.search("AdamW|Params|num_workers|max_epochs|litlogger", out + err)
    commands = [shlex.split(line)[1:] for line in out.partition("Next:\n")[2].splitlines()]
    assert [command[0] for command in commands] == ["test", "predict", "fit"]
    for command in commands:
        main([*command, *(["--trainer.max_steps", "1"] if command[0] == "fit" else [])])
    assert len(rows("predictions.csv")) == 3
    assert len(list(Path("runs").glob("*/report.html"))) == 2


@pytest.mark.parametrize(("classes", "sizes"), [(3, [3]), (102, [24, 102]), (1000, [24])])
def test_a_large_confusion_matrix_starts_with_the_most_confused_classes(classes, sizes):
    names = [f"class {index}" for index in range(classes)]
    confusions = Counter({(name, name): 9 for name in names})
    confusions.update({(name, names[index - 1]): 1 for index, name in enumerate(names)})
    confusions[names[-1], names[1]] += 5
    found = matrices(confusions, names)
    assert [len(matrix.rows) for matrix in found] == sizes
    assert all(sum(counts) == (15 if name == names[-1] else 10) for matrix in found for name, counts in matrix.rows)
    if classes > 24:
        assert found[0].columns[:2] == [names[-1], names[1]]
        assert found[0].rows[0][1][:2] == [9, 5]


@pytest.mark.parametrize("values", [[], [0, 0], [100, 100], [0.899999, 0.9], [-3e-9, 5e-9], [1e9, 1e9 + 64], [0, 1e38]])
def test_an_axis_spans_its_values_with_a_few_distinct_ticks(values):
    axis = Axis("", values)
    assert all(-1e-5 <= axis.share(value) <= 1 + 1e-5 for value in values)
    assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 7
