import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from rgc_lightning import devices


@pytest.fixture
def gpus(monkeypatch):
    """Install an nvidia-smi that lists these compute capabilities, and return the devices that CUDA is asked about."""

    def install(*capabilities):
        script, asked = Path("nvidia-smi"), []
        script.write_text("#!/bin/sh\n" + "".join(f"echo {each}\n" for each in capabilities))
        script.chmod(0o700)
        monkeypatch.setenv("PATH", str(Path.cwd()))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        in_cudas_order = [(int(each), 0) for each in sorted(capabilities, reverse=True)]
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda device: asked.append(device) or in_cudas_order[device.index]
        )
        return asked

    if sys.platform == "win32":
        pytest.skip("needs a shell script")
    return install


@pytest.mark.parametrize(("capability", "precision"), [(7.5, "16-mixed"), (8.0, "bf16-mixed"), (12.0, "bf16-mixed")])
def test_precision_is_chosen_without_starting_cuda(gpus, capability, precision):
    asked = gpus(capability, capability)
    assert devices.best_precision(torch.device("cuda", 1)) == precision
    assert asked == []


def test_among_different_gpus_the_chosen_one_decides_the_precision(gpus):
    gpus(7.5, 9.0)
    assert [devices.best_precision(torch.device("cuda", index)) for index in (0, 1)] == ["bf16-mixed", "16-mixed"]


def test_cuda_is_asked_if_there_is_no_nvidia_smi(gpus):
    gpus(7.5)
    Path("nvidia-smi").unlink()
    assert devices.best_precision(torch.device("cuda", 0)) == "16-mixed"


@pytest.mark.parametrize(("has_bf16", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_a_cpu_uses_bf16_only_if_it_has_the_instructions(monkeypatch, has_bf16, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert devices.best_precision(torch.device("cpu")) == precision
    assert devices.best_precision(torch.device("mps")) == "32-true"


def test_mps_has_no_float64_and_no_memory_of_its_own():
    assert devices.float64_device("mps") == torch.device("cpu")
    assert devices.free_memory(torch.device("mps")) == devices.free_memory(torch.device("cpu")) == 0


@pytest.mark.parametrize(("name", "version"), [("torch", "2.13"), ("torchvision", "0.28")])
def test_releases_with_wrong_gradients_on_mps_are_excluded_on_macos_only(name, version):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    needs = [each for each in map(Requirement, project["dependencies"]) if each.name == name]
    for system, allowed in (("linux", True), ("darwin", False)):
        applying = [each for each in needs if not each.marker or each.marker.evaluate({"sys_platform": system})]
        assert all(version in each.specifier for each in applying) == allowed


# The comparisons, and the shortcuts for them, that belong in devices.py.
ASKS_THE_KIND = re.compile(
    r"""\.type\s*(==|!=|(not )?in)\s*[({\[]?\s*["']|["']\s*(==|!=)\s*[\w.]+\.type\b|\.is_(cuda|mps|cpu)\b"""
    r"""|(==|!=|\bin)\s*[({\[]?\s*["'](cuda|mps|cpu)\b|torch\.(cuda|mps)\.|non_blocking\s*=\s*True"""
)


@pytest.mark.parametrize(
    "line", ['x.device.type == "cuda"', '"mps" != device.type', 'kind in ("cuda", "mps")', "x.is_cuda"]
)
def test_the_search_finds_a_question_about_the_kind_of_device(line):
    assert ASKS_THE_KIND.search(line)


def test_only_devices_py_asks_which_kind_a_device_is():
    own = Path(devices.__file__)
    sources = {path: path.read_text(encoding="utf-8").splitlines() for path in own.parent.rglob("*.py") if path != own}
    assert [f"{path}: {line}" for path, lines in sources.items() for line in lines if ASKS_THE_KIND.search(line)] == []
