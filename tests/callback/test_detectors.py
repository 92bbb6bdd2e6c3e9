import copy
import random

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from rgc_lightning import RGCHeadInit, init_head
from rgc_lightning.heads import HeadInitError
from tests.detectors import HEADS, KINDS, UNSHORTENED, Detecting, batches, detector, losses, pictures, solved_layers
from tests.toys import snapshot, trainer

each_kind = pytest.mark.parametrize("kind", KINDS)


def solve(module, loader, settings=None, **options):
    callback = RGCHeadInit(**options)
    trainer(callback, **settings or {}).fit(module, loader)
    return callback.report


@each_kind
def test_the_callback_gives_init_heads_head(kind):
    module = Detecting(kind)
    bare = copy.deepcopy(module.network)
    init_head(bare, batches(kind), calibration=UNSHORTENED[kind])
    report = solve(module, batches(kind))
    assert report.heads == tuple(f"network.{name}" for name in solved_layers(kind))
    assert report.metrics()["rgc/images"] == 12
    torch.testing.assert_close(module.network.state_dict(), bare.state_dict(), rtol=1e-2, atol=1e-2)


@each_kind
def test_training_is_as_from_the_same_head_without_the_callback(kind):
    def train(module, *callbacks):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1)
        trainer(*callbacks, max_epochs=1).fit(module, batches(kind, shuffle=True))
        return snapshot(module), torch.rand(()), np.random.rand(), random.random()

    module = Detecting(kind)
    solved = copy.deepcopy(module)
    torch.manual_seed(1)
    solve(solved, batches(kind))
    assert train(module, RGCHeadInit(calibration=UNSHORTENED[kind])) == train(solved)


@each_kind
def test_bfloat16_autocast_reaches_the_head(kind):
    module, seen = Detecting(kind), []
    module.network.get_submodule(HEADS[kind]).register_forward_hook(lambda *call: seen.append(call[2].dtype))
    assert solve(module, batches(kind), {"precision": "bf16-mixed"}).status == "solved"
    assert set(seen) == {torch.bfloat16}


@each_kind
def test_an_interrupt_inside_the_detector_changes_nothing(kind):
    module, calls = Detecting(kind), []

    def interrupt(*call):
        calls.append(call)
        if len(calls) == 3:
            raise KeyboardInterrupt

    module.network.get_submodule(HEADS[kind]).register_forward_hook(interrupt)
    before, attributes = snapshot(module), [set(vars(part)) for part in module.network.modules()]
    with pytest.raises(SystemExit):
        solve(module, batches(kind))
    assert snapshot(module) == before
    assert [set(vars(part)) for part in module.network.modules()] == attributes


def test_targets_come_from_the_detectors_call_and_skipped_batches_are_left_out():
    class Renumbering(Detecting):
        def training_step(self, batch, batch_idx):
            if batch_idx == 0:
                return None
            targets = [target | {"labels": target["labels"] - 1} for target in batch[1]]
            return sum(self.network.forward(batch[0], targets=targets).values())

    report = solve(Renumbering("fcos"), batches("fcos"))
    assert (report.images, report.absent_classes) == (8, (2,))


def test_a_step_that_runs_the_detector_in_parts_needs_forward():
    class InParts(Detecting):
        def training_step(self, batch, batch_idx):
            return self.network.backbone(torch.stack(batch[0]))["0"].mean()

    with pytest.raises(HeadInitError, match="never calls the detector `network`"):
        solve(InParts("fcos"), batches("fcos"))
    report = solve(InParts("fcos"), batches("fcos"), forward=lambda module, batch: losses(module.network, batch))
    assert report.status == "solved"


def test_of_several_detectors_the_one_that_trains_is_solved_and_its_average_follows():
    module = Detecting("fcos")
    module.average, module.teacher = AveragedModel(module.network).eval(), detector("retinanet")
    with pytest.raises(HeadInitError, match="Found 2 detectors, `network` and `teacher`"):
        solve(module, batches("fcos"))
    assert solve(copy.deepcopy(module), batches("fcos"), head="network").status == "solved"
    module.teacher.requires_grad_(False)
    assert solve(module, batches("fcos")).heads[0] == f"network.{HEADS['fcos']}"
    torch.testing.assert_close(module.average.module.state_dict(), module.network.state_dict())


def test_a_limited_epoch_limits_the_images():
    settings = {"max_epochs": 1, "limit_train_batches": 2}
    assert solve(Detecting("fcos"), batches("fcos", pictures(24)), settings).images == 8
