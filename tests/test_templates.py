import runpy
import sys
from pathlib import Path

from tests.photos import SMALL, photos

TEMPLATES = Path(__file__).parents[1] / "templates"


def run(name, *args, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
    runpy.run_path(str(TEMPLATES / name), run_name="__main__")


def test_the_cli_template_fits_and_tests(monkeypatch, capsys):
    run("cli.py", "fit", "--data.root", photos("data"), *SMALL, "--trainer.max_epochs", 0, monkeypatch=monkeypatch)
    run("cli.py", "test", "--ckpt_path", "best", monkeypatch=monkeypatch)
    assert "test/acc 1," in capsys.readouterr().out


def test_the_module_template_trains(monkeypatch, capsys):
    options = ["--backbone", "test_resnet", "--no-pretrained", "--image_size", 32, "--epochs", 1]
    run("module.py", photos("data"), *options, monkeypatch=monkeypatch)
    assert "Validation accuracy: 100.0%" in capsys.readouterr().out
    assert len((TEMPLATES / "module.py").read_text().splitlines()) < 100
