import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check

PROJECT = Path(__file__).parents[1]


def results():
    (cases,) = json.loads(Path("gpu_check.json").read_text()).values()
    return cases


def test_the_miniature_runs_every_part_without_extras_or_downloads(monkeypatch):
    for name in ("wandb", "jsonargparse", "sklearn", "faster_coco_eval"):
        Path(f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setenv("HF_HOME", str(Path("empty").absolute()))
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--output", Path.cwd()]
    subprocess.run(command, cwd=PROJECT, check=True)
    tests, head, *timed, _ = results().values()
    assert tests["summary"].startswith("1 passed")
    assert head["relative_error"] < 1e-6
    assert [case.get("seconds", case.get("ratio")) > 0 for case in timed] == [True] * 3


def test_a_part_that_breaks_fails_the_check_and_the_others_still_run(monkeypatch):
    def head(*_):
        raise RuntimeError("device-side assert")

    monkeypatch.setattr(gpu_check, "head", head)
    with pytest.raises(SystemExit, match="Failed: head"):
        gpu_check.main(["--device", "cpu", "--output", ".", "--only", "head", "solve"])
    assert [next(iter(case)) for case in results().values()] == ["error", "seconds", "torch"]
