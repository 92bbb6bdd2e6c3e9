import os

import pytest
import torch
from hypothesis import settings
from torch.utils.data import BatchSampler, DataLoader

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


@pytest.fixture(autouse=True)
def unpatched_loaders():
    """Lightning patches these classes around a `*_dataloader` hook, and leaves them so if the hook raises."""
    classes = [cls for base in (DataLoader, BatchSampler) for cls in (base, *base.__subclasses__())]
    before = [dict(vars(cls)) for cls in classes]
    yield
    for cls, attributes in zip(classes, before, strict=True):
        for name in vars(cls).keys() - attributes.keys():
            delattr(cls, name)
        for name in attributes.keys() & {"__init__", "__setattr__", "__delattr__"}:
            setattr(cls, name, attributes[name])
