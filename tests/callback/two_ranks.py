"""Run as one of two nodes by test_distributed.py. Starting processes is slow, so they share all the scenarios."""

import os
import time
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils import data

from rgc_lightning import RGCHeadInit, init_head
from tests.detectors import Detecting, batches, pictures
from tests.kinds import every_kind
from tests.textures import multi_depth, textures
from tests.toys import Toy, blobs, loader, network, trainer

FIXED = {"ridge": 0.1, "norm_stats": "running", "max_samples": None}
X, Y = blobs(101)


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(zip(X[self.rows], Y[self.rows], strict=True))


class Gathering(Toy):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch[1] if self.trainer._accelerator_connector.use_distributed_sampler else torch.ones(1))
        return super().training_step(batch, batch_idx)


class CentringLate(Gathering):
    mean = 0

    def on_train_start(self):
        self.mean = 3

    def logits(self, inputs):
        return super().logits(inputs - self.mean)

    def on_train_batch_start(self, batch, batch_idx):
        return -1  # ends the run before its first step


class LoadingEarly(Toy):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class LetGlooFinish(L.Callback):
    """A process that exits straight after a collective can abort, while gloo's thread is still freeing its tensors."""

    def teardown(self, *args, **kwargs):
        time.sleep(1)


def fit(rows, module=Toy, options=FIXED, **settings):
    torch.manual_seed(0)
    model, callback = module(norm=True), RGCHeadInit(**options)
    try:
        trainer(callback, **settings).fit(model, rows)
    except Exception as error:
        return str(error)
    return callback.report.rows, model.state_dict()


def fit_detector(**settings):
    torch.manual_seed(0)
    module, callback = Detecting("fcos"), RGCHeadInit(norm_stats="running")
    trainer(callback, **settings).fit(module, batches("fcos", pictures(11)))
    return callback.report.images, callback.report.rows, module.state_dict()


def fit_every_kind(**settings):
    torch.manual_seed(0)
    module, callback = every_kind(X, Y), RGCHeadInit(**FIXED)
    trainer(callback, **settings).fit(module, loader(X, Y))
    return dict(callback.report.scores), module.state_dict()


def object_collectives(rows, **settings):
    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
        fit(loader(*blobs(rows)), **settings)
    return gather.call_count


def solve_multi_depth(rows):
    model = multi_depth(dead_top=True)
    report = init_head(model, loader(*(each[rows] for each in textures(41))), verbose=False)
    return report.rows, model.chosen_depths, model(textures(8, seed=1)[0]).detach()


def sharded():
    torch.manual_seed(0)
    model = network()
    init_head(model, loader(X, Y, sampler=data.DistributedSampler(X)), **FIXED)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with torch.no_grad():
        result = float((model.eval()(X).argmax(1) == Y).float().mean())
    model.reshard()
    try:
        init_head(model, loader())
    except ValueError as error:
        return result, str(error)


if __name__ == "__main__":
    rank = int(os.environ["NODE_RANK"])
    ddp = {"strategy": "ddp", "devices": 1, "num_nodes": 2}
    own = {**ddp, "use_distributed_sampler": False}
    uneven = slice(0, 80) if rank == 0 else slice(80, None)
    results = {
        "odd": fit(loader(X, Y, shuffle=True), **ddp),
        "large": fit(loader(*blobs(9001, distance=0.5), batch_size=512), **ddp),
        "subset": fit(loader(X, Y, sampler=data.SubsetRandomSampler(range(51))), **ddp),
        "subset loaded early": fit(loader(X, Y, sampler=data.SubsetRandomSampler(range(51))), LoadingEarly, **ddp),
        "gathered labels": fit(loader(X, Y), Gathering, **ddp),
        "late hook": fit(loader(X + 3, Y), CentringLate, FIXED | {"calibration": "predictive"}, max_epochs=1, **ddp),
        "own loader": fit(loader(), options=FIXED | {"dataloader": loader(X[uneven], Y[uneven])}, **ddp),
        "same loader": fit(loader(), options=FIXED | {"dataloader": loader(X, Y)}, **ddp),
        "own sampler": fit(loader(X, Y, sampler=data.DistributedSampler(X, 2, rank)), **own),
        "own data": fit(loader(X[uneven], Y[uneven]), Gathering, **own),
        "same stream": fit(data.DataLoader(Stream(slice(None)), 16), **ddp),
        "empty shard": fit(data.DataLoader(Stream(slice(101 * rank)), 16), **ddp),
        "defaults": fit(loader(X, Y), options={}, **ddp),
        "trained": fit(loader(X, Y), options={}, max_epochs=2, **ddp),
        "bad features": fit(loader(X * (torch.nan if rank else 1), Y), **own),
        "bad label": fit(loader(X, Y.where(torch.arange(101) < 100, 9 * rank)), **own),
        "detector": fit_detector(**ddp),
        "every kind": fit_every_kind(**ddp),
        "collectives": [object_collectives(rows, **ddp) for rows in (100, 1000)],
        "multi-depth": solve_multi_depth(slice(30) if rank else slice(30, None)),
        "sharded": sharded(),
    }
    torch.save(results, f"rank{rank}.pt")
    dist.barrier()
    LetGlooFinish().teardown()
