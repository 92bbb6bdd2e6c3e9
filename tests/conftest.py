import os

import pytest
import torch
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
torch.set_num_threads(1)  # the tests run in parallel processes
settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run each test seeded, in its own folder, with its own image cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    environment = dict(os.environ)
    torch.manual_seed(0)
    yield
    os.environ.clear()  # Lightning leaves seeds and ranks behind
    os.environ.update(environment)
