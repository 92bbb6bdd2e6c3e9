"""The checks that the other tests rely on. A real GPU takes these tests too, which holds the simulator to its rules."""

import pytest
import torch
import torch.nn.functional as F

from rgc_lightning import devices

ACCELERATORS = "cuda", "mps", "sim-cuda", "sim-mps"


@pytest.mark.on(*ACCELERATORS)
def test_mixed_devices_and_numpy_are_refused(device):
    tensor = torch.ones(3, device=device)
    for mistake in (lambda: tensor + torch.ones(3), lambda: torch.cat([tensor, torch.ones(3)])):
        with pytest.raises(RuntimeError, match="device"):
            mistake()
    with pytest.raises(TypeError):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        tensor.normal_(generator=torch.Generator())


@pytest.mark.on("cuda", "sim-cuda")
@pytest.mark.parametrize(
    ("work", "waits_for_it"),
    [
        (lambda x: x.sum().item(), True),
        (lambda x: x.cpu(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x[torch.tensor([0, 1])], True),
        (lambda x: torch.tensor([1.0], device=x.device), True),
        (lambda x: x.masked_fill(x > 0, 2).cumsum(0), False),
        (lambda x: x[devices.send(torch.tensor([0, 1]), x.device)], False),
    ],
)
def test_waits_are_recorded_by_line(device, recorded_waits, work, waits_for_it):
    tensor = torch.ones(3, device=device)
    with recorded_waits() as waits:
        work(tensor)
    assert bool(waits) == waits_for_it
    assert all(__file__ in line for line in waits)


@pytest.mark.on("cuda", "sim-cuda")
def test_autocast_narrows_products_and_widens_sums(device):
    with torch.autocast(device.type, torch.float16):
        product = F.linear(*torch.ones(2, 3, 3, device=device))
        assert (product.dtype, product.sum().dtype) == (torch.float16, torch.float32)


@pytest.mark.on(*ACCELERATORS)
def test_the_device_has_its_own_random_stream(device):
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand(9, device=device), torch.rand(9, device=device))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.on("sim-mps")
def test_mps_refuses_float64_missing_kernels_and_non_blocking_copies(device):
    with pytest.raises(TypeError, match="float64"):
        torch.ones(3, device=device).double()
    with pytest.raises(NotImplementedError, match="batch_norm_stats"):
        torch.batch_norm_stats(torch.ones(3, 2, device=device), 1e-5)
    with pytest.raises(RuntimeError, match="non-blocking"):
        torch.ones(3).to(device, non_blocking=True)
    assert devices.float64_device(device) == torch.device("cpu")
    assert devices.send(torch.ones(3), device).tolist() == [1, 1, 1]
