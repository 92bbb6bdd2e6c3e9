"""Multi-label, regression, dense, token, cosine and grown heads. test_detector.py has the box layer."""

import copy
import itertools
from contextlib import ExitStack

import pytest
from torch.utils.data import default_collate

from rgc_lightning import RGCHeadInit
from tests import toys
from tests.kinds import every_kind

X, Y = toys.blobs(120, distance=0.7)


def test_every_kind_of_head_is_the_cpus(trainer):
    on_device, solvers = copy.deepcopy(on_cpu := every_kind(X, Y)), [RGCHeadInit(), RGCHeadInit()]
    toys.trainer(solvers[0]).fit(on_cpu, toys.loader(X, Y, batch_size=60))
    trainer(solvers[1]).fit(on_device, toys.loader(X, Y, batch_size=60))
    assert len(solvers[1].report.scores) == 7
    assert solvers[1].report.scores == pytest.approx(solvers[0].report.scores, abs=0.02)
    assert on_device.training_step((X, Y), 0).item() == pytest.approx(on_cpu.training_step((X, Y), 0).item(), rel=0.01)


@pytest.mark.on("cuda", "sim-cuda")
def test_no_batch_waits_for_any_kind_of_head(trainer, recorded_waits):
    calls, recorded = itertools.count(), []

    def collate(samples):
        if (call := next(calls)) == 4:
            recorded.append(stack.enter_context(recorded_waits()))
        elif call == 11:  # by when the dense heads have summed a block of rows
            stack.close()
        return default_collate(samples)

    with ExitStack() as stack:
        batches = toys.loader(X[:48], Y[:48], batch_size=4, collate_fn=collate)
        trainer(RGCHeadInit(), precision="bf16-mixed").fit(every_kind(X, Y, side=10), batches)
    assert recorded == [[]]
