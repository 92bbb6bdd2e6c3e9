import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
os.environ["HF_HUB_OFFLINE"] = "1"  # a test that downloads would depend on the network
torch.set_num_threads(1)  # the tests run in parallel processes
with suppress(ModuleNotFoundError):  # `make gpu-check` runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    devices = ["sim-cuda", "sim-mps", "cuda", "mps", "cpu"]
    parser.addoption("--device", choices=devices, help="run tests/accelerator on this device")
    parser.addoption("--require-simulator", action="store_true", help="fail if the simulated device cannot run")


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*devices): the values of --device that this test is for")


def pytest_collection_modifyitems(config, items):
    def applies(item):
        device, marker = config.getoption("device"), item.get_closest_marker("on")
        if Path(__file__).with_name("accelerator") not in item.path.parents:
            return True
        return device in marker.args if marker else device is not None

    items[:] = filter(applies, items)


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
