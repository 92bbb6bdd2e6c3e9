import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils import data

from rgc_lightning import RGCHeadInit
from rgc_lightning.heads import HeadInitError
from tests.callback.two_ranks import FIXED, LetGlooFinish, X, Y, fit, fit_detector, fit_every_kind, solve_multi_depth
from tests.toys import Toy, blobs, loader, trainer

pytestmark = pytest.mark.xdist_group("two ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {"MASTER_PORT": str(port), "PYTHONPATH": str(Path(__file__).parents[2]), "LOCAL_RANK": "0"}
    command = [sys.executable, "-m", "tests.callback.two_ranks"]
    nodes = [subprocess.Popen(command, cwd=folder, env=shared | {"NODE_RANK": str(rank)}) for rank in range(2)]
    try:
        assert [node.wait(timeout=240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("scenario", "rows"),
    [
        *((name, (X, Y)) for name in ("odd", "own sampler", "own data", "same stream", "empty shard")),
        *((name, (X, Y)) for name in ("gathered labels", "late hook", "own loader", "same loader")),
        *((name, (X[:51], Y[:51])) for name in ("subset", "subset loaded early")),
        ("large", blobs(9001, distance=0.5)),
    ],
)
def test_two_nodes_count_each_row_once_and_give_the_one_process_head(ranks, scenario, rows):
    expected = fit(data.DataLoader(data.TensorDataset(*rows), 512))
    for results in ranks:
        torch.testing.assert_close(results[scenario], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("scenario", ["defaults", "trained"])
def test_by_default_ranks_end_identical(ranks, scenario):
    first, second = (results[scenario][1] for results in ranks)
    # Training gives each rank its own running statistics, until DDP's next broadcast.
    names = [name for name in first if scenario == "defaults" or "running" not in name]
    assert all(torch.equal(first[name], second[name]) for name in names)
    assert first["body.1.running_mean"].any()


@pytest.mark.parametrize(("scenario", "cause"), [("bad features", "NaN"), ("bad label", "out of range")])
def test_an_error_on_one_rank_is_raised_on_both(ranks, scenario, cause):
    assert all(cause in results[scenario] for results in ranks)


def test_two_nodes_give_the_one_process_detector(ranks):
    expected = fit_detector()
    for results in ranks:
        torch.testing.assert_close(results["detector"], expected, rtol=0, atol=1e-3)


def test_two_nodes_give_every_kind_of_head_as_one_process_does(ranks):
    expected = fit_every_kind()
    assert len(expected[0]) == 7  # the grown head has no score
    for results in ranks:
        torch.testing.assert_close(results["every kind"], expected, rtol=0, atol=1e-3)


def test_more_batches_take_no_more_collectives(ranks):
    few, many = ranks[0]["collectives"]
    assert few == many


def test_two_nodes_choose_the_one_process_depths(ranks):
    count, depths, logits = solve_multi_depth(slice(None))
    for results in ranks:
        assert results["multi-depth"][:2] == (count, depths)
        torch.testing.assert_close(results["multi-depth"][2], logits, rtol=0, atol=0.02)


def test_init_head_before_fsdp_works_and_after_it_is_refused(ranks):
    for accuracy, refusal in (results["sharded"] for results in ranks):
        assert accuracy > 0.95
        assert "before wrapping" in refusal


def test_ddp_spawn_on_one_node():
    module = Toy(norm=True)
    trainer(RGCHeadInit(**FIXED), LetGlooFinish(), strategy="ddp_spawn", devices=2).fit(module, loader(X, Y))
    torch.testing.assert_close(module.state_dict(), fit(loader(X, Y))[1], rtol=0, atol=1e-5)


def test_a_sharding_strategy_is_refused():
    with pytest.raises(HeadInitError, match="init_head"):
        RGCHeadInit().setup(trainer(strategy=ModelParallelStrategy(), devices=1), Toy(), "fit")
