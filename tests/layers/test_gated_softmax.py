import itertools
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from rgc_lightning import GatedSoftmax

both_forms = pytest.mark.parametrize("factors", [None, 7])


def random_layer(factors, dtype=torch.float64):
    layer = GatedSoftmax(5, 3, hidden=4, factors=factors).to(dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


@both_forms
def test_marginal_and_posterior_match_enumeration(factors):
    layer, x = random_layer(factors), torch.randn(6, 5, dtype=torch.float64)
    states = torch.tensor(list(itertools.product([0, 1], repeat=4)), dtype=torch.float64)
    scores = torch.einsum("sk,ckd,nd->ncs", states, layer.gate_weights(), x) + layer.hidden_bias @ states.T
    scores = scores + (x @ layer.weight.T + layer.bias)[..., None]
    joint = scores.flatten(1).softmax(dim=1).view_as(scores)

    assert_close(layer(x).softmax(dim=1), joint.sum(dim=2))
    assert_close(layer.hidden_posterior(x), scores.softmax(dim=2) @ states)


@both_forms
def test_gradcheck(factors):
    layer = random_layer(factors)
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def logits(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(logits, (torch.randn(2, 5, dtype=torch.float64, requires_grad=True), *parameters))


def test_factored_matches_full():
    factored, full = random_layer(7), random_layer(None)
    state = factored.state_dict()
    factors = (state.pop(name) for name in ("class_factors", "hidden_factors", "filters"))
    gates = torch.einsum("cf,kf,fd->ckd", *factors)
    full.load_state_dict(state | {"filters": gates})
    x = torch.randn(6, 5, dtype=torch.float64)
    assert_close(factored(x), full(x))


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_inputs_stay_finite(factors, dtype):
    layer = random_layer(factors, dtype)
    logits = layer(1e6 * torch.randn(6, 5, dtype=dtype))
    F.cross_entropy(logits, torch.arange(6) % 3).backward()
    assert logits.dtype == dtype
    assert all(tensor.isfinite().all() for tensor in (logits, *(p.grad for p in layer.parameters())))


@both_forms
def test_bf16_keeps_the_differences_between_classes(factors):
    # The gates of a class sum to about 700 here, where neighbouring bf16 numbers are 4 apart.
    layer, x = GatedSoftmax(16, 3, hidden=1024, factors=factors), torch.randn(8, 16)
    expected = layer(x).softmax(dim=1)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_close(layer(x).softmax(dim=1), expected, atol=0.01, rtol=0)
    assert_close(layer.bfloat16()(x.bfloat16()).float().softmax(dim=1), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("factors", [None, 1, 6, 7])
def test_start_from_linear_gives_the_linear_logits_in_place(factors):
    layer, linear, x = random_layer(factors, torch.float32), torch.nn.Linear(5, 3), 10 * torch.randn(6, 5)
    addresses, random_state = [p.data_ptr() for p in layer.parameters()], torch.get_rng_state()

    layer.start_from_linear(linear.weight, linear.bias)
    assert_close(layer(x), linear(x))
    assert [p.data_ptr() for p in layer.parameters()] == addresses
    assert torch.equal(torch.get_rng_state(), random_state)

    layer.start_from_linear(layer.weight, layer.bias)
    assert_close(layer(x), linear(x))


@pytest.mark.parametrize("factors", [None, 16])
def test_gates_learn_xor_after_a_linear_start(factors):
    x, labels = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1]]), torch.tensor([0, 0, 1, 1])
    layer = GatedSoftmax(2, 2, hidden=4, factors=factors)
    layer.start_from_linear(torch.randn(2, 2), torch.randn(2))
    F.cross_entropy(layer(x), labels).backward()
    assert all(parameter.grad.abs().max() > 1e-5 for parameter in layer.parameters())
    assert len(layer.filters.grad.flatten(end_dim=-2).unique(dim=0)) == layer.filters.shape[:-1].numel()

    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(layer(x), labels).backward()
        optimizer.step()
    assert torch.equal(layer(x).argmax(dim=1), labels)


def test_onnx_export_with_any_batch_size():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    both = torch.nn.Sequential(random_layer(7, torch.float32), GatedSoftmax(3, 4)).eval()
    program = torch.onnx.export(both, (torch.randn(2, 5),), dynamic_shapes=({0: "batch"},), verbose=False)
    x = 100 * torch.randn(9, 5)
    assert_close(program(x)[0], both(x), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("wrong", [{"in_features": 0}, {"num_classes": 1}, {"hidden": 2.5}, {"factors": 0}])
def test_bad_sizes_are_named(wrong):
    with pytest.raises(ValueError, match=f"`{next(iter(wrong))}` to be an integer"):
        GatedSoftmax(**{"in_features": 5, "num_classes": 3} | wrong)


def test_bad_shapes_are_named():
    layer = GatedSoftmax(5, 3)
    with pytest.raises(ValueError, match=r"shape \[N, 5\], but got \[2, 4\]"):
        layer(torch.zeros(2, 4))
    with pytest.raises(ValueError, match=r"but got \[1, 5\] and \[3\]"):
        layer.start_from_linear(torch.zeros(1, 5), torch.zeros(3))


def test_importing_the_layer_stays_light():
    code = "import sys, rgc_lightning.gated_softmax.plot; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"timm", "torchvision", "wandb", "matplotlib"} & set(loaded)
