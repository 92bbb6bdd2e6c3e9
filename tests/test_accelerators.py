"""Run tests/accelerator on the simulated device, which needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROJECT = Path(__file__).parents[1]


@pytest.mark.parametrize("device", ["sim-cuda", "sim-mps"])
def test_on_the_simulated_device(device, pytestconfig):
    if torch.__version__ < "2.14" and not pytestconfig.getoption("require_simulator"):
        pytest.skip("the simulated device needs torch 2.14")
    options = ["--device", device, "--basetemp", Path("inner").absolute(), "-q", "-p", "no:cacheprovider", "--tb=short"]
    command = [sys.executable, "-m", "pytest", "tests/accelerator", *options]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
