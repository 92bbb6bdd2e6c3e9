"""Progress in a terminal and in a log."""

import io
import re
import sys

import pytest

from rgc_lightning import console
from rgc_lightning.finetune import ImageDataModule
from rgc_lightning.images.listing import visible_files
from tests.photos import SMALL, main, photos, run, touch

WITH_BARS = [*SMALL, "--trainer.enable_progress_bar", "true"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def labels_in(text):
    return set(re.findall(r"(\w[\w ()]*): +\d+%[^\r\n]* left", text))


def test_a_terminal_gets_a_bar_for_every_wait(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    folder = run("fit", "--data.root", photos("photos"), *WITH_BARS, "--trainer.max_epochs", 1)
    run("test", "--ckpt_path", folder)
    main(["predict", "--ckpt_path", str(folder), "--data.root", "photos"])
    scan = {"Listing files", "Checking the cache", "Decoding", *(f"Finding copies ({n} of 3)" for n in (1, 2, 3))}
    assert labels_in(terminal.getvalue()) >= {*scan, "RGC features", "Training", "Validating", "Testing", "Predicting"}
    assert terminal.getvalue().rpartition("left")[2].strip() == ""  # the last bar is wiped


def test_a_log_gets_whole_lines_that_count_the_steps_of_all_epochs(monkeypatch, capsys):
    monkeypatch.setattr(console, "LOG_INTERVAL", 0)
    run("fit", "--data.root", photos("photos"), *WITH_BARS, "--trainer.max_epochs", 2)
    out, log = capsys.readouterr()
    assert not {"\r", "\x1b"} & {*out, *log}
    assert re.search(r"^Training: +67%, 4/6 steps, \d\d:\d\d left, epoch=2, val/acc=", log, re.MULTILINE)


def test_a_short_wait_leaves_nothing_in_a_log(capsys):
    assert list(console.progress(range(3), "Waiting")) == [0, 1, 2]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("total", [None, 0, 1, float("inf")])
def test_a_total_may_be_unknown_or_too_low(total, monkeypatch, capsys):
    monkeypatch.setattr(console, "LOG_INTERVAL", 0)
    assert list(console.progress(iter("abc"), "Waiting", total, "files")) == ["a", "b", "c"]
    assert " 3" in capsys.readouterr().err.splitlines()[-1]


def test_listing_knows_its_share_before_it_knows_the_files(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(console, "LOG_INTERVAL", 0)
    touch("data/train/a/1.png", "data/train/b/1.png", "data/val/a/1.png")
    assert len(list(visible_files(tmp_path / "data"))) == 3
    assert sorted({*map(int, re.findall(r"(\d+)%", capsys.readouterr().err))}) == [0, 25, 50, 100]


def test_hashing_the_data_has_a_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    ImageDataModule(photos("photos", each=2)).fingerprint()
    assert "Hashing" in labels_in(terminal.getvalue())
