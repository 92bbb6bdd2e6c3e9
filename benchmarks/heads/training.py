"""Fine-tune one problem in a plain LightningModule, and score it along the way."""

import contextlib
import io
import time
from functools import cache

import lightning as L
import torch
from torch.utils.data import DataLoader

from benchmarks.measuring import quiet_trainer
from rgc_lightning.training.optimization import warmup_cosine


class FineTuning(L.LightningModule):
    def __init__(self, problem, lr, multiplier):
        super().__init__()
        self.problem, self.lr, self.multiplier = problem, lr, multiplier
        self.network = problem.network().to(memory_format=torch.channels_last)

    def training_step(self, batch, batch_idx):
        return self.problem.loss(self.network(batch[0]).float(), batch[1])

    def configure_optimizers(self):
        head = list(self.network.get_submodule(self.problem.head).parameters())
        body = [each for each in self.parameters() if each not in set(head)]
        groups = [{"params": body}, {"params": head, "lr": self.lr * self.multiplier}]
        optimizer = torch.optim.AdamW(groups, self.lr, fused=True)
        schedule = warmup_cosine(optimizer, self.trainer.max_steps, 0.1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @torch.no_grad()
    def score(self, dataset):
        inputs, targets = dataset.tensors
        self.eval()
        with torch.autocast(self.device.type, torch.bfloat16):
            outputs = [self.network(each.to(self.device)) for each in inputs.split(2 * self.problem.batch_size)]
        self.train()
        return round(100 * float(self.problem.score(torch.cat(outputs).float().cpu(), targets)), 2)


class Curve(L.Callback):
    """Scores `dataset` at `steps`, against CPU seconds that hold the feature pass and leave out the scoring."""

    def __init__(self, dataset, steps):
        self.dataset, self.steps, self.seconds, self.scores = dataset, steps, [], []

    def on_fit_start(self, trainer, module):
        self._origin = time.process_time()

    def on_train_start(self, trainer, module):
        self.on_train_batch_end(trainer, module)

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step in self.steps:
            paused = time.process_time()
            self.seconds.append(round(paused - self._origin, 2))
            self.scores.append(module.score(self.dataset))
            self._origin += time.process_time() - paused


@cache
def dataset_of(problem, data, split):
    return problem.dataset(data, split)


def train(problem, data, callbacks, lr, multiplier, split, steps, seed=0):
    """Train until the last of `steps`, and return the seconds and the scores on `split` at each of them."""
    L.seed_everything(seed, verbose=False)
    module, curve = FineTuning(problem, lr, multiplier), Curve(dataset_of(problem, data, split), steps)
    loader = DataLoader(dataset_of(problem, data, "train"), problem.batch_size, shuffle=True, drop_last=True)
    with contextlib.redirect_stdout(io.StringIO()):
        quiet_trainer(callbacks=[curve, *callbacks], max_steps=steps[-1], precision="bf16-mixed").fit(module, loader)
    return {"seconds": curve.seconds, "scores": curve.scores}
