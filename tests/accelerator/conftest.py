"""These tests run on the device that `--device` names. Without it, tests/test_accelerators.py starts them."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from tests import toys


@pytest.fixture(scope="session")
def device(pytestconfig):
    kind, _, rules = pytestconfig.getoption("device").partition("-")
    if not rules:
        return torch.empty(0, device=kind).device
    from tests.accelerator import simulator

    return simulator.install(rules)


@pytest.fixture(autouse=True)
def _install_before_any_backward_pass(device):
    torch.manual_seed(0)


@pytest.fixture
def trainer(device):
    """Return a maker of quiet Trainers on the device."""
    return lambda *callbacks, **settings: toys.trainer(*callbacks, accelerator=device.type, devices=1, **settings)


@pytest.fixture
def recorded_waits(device):
    """Return a context manager whose list holds, once it ends, the Python line of each wait for the device."""
    if device.type != "cuda":
        from tests.accelerator import simulator

        return simulator.recorded_waits

    @contextmanager
    def on_cuda():
        waits = []
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [f"{each.filename}:{each.lineno}" for each in caught if "synchronizing CUDA" in str(each.message)]

    return on_cuda
