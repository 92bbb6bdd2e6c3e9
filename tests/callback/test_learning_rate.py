import lightning as L
import pytest
import timm.scheduler
import torch
from torch.optim import lr_scheduler as torch_schedulers

from rgc_lightning import RGCHeadInit
from rgc_lightning.heads import HeadInitError
from tests.toys import Toy, loader, trainer


def rates(optimizer, factor=1.0):
    return [factor * group["lr"] for group in optimizer.param_groups]


SCHEDULERS = {
    "step": lambda opt: torch_schedulers.StepLR(opt, 3),
    "lambda": lambda opt: torch_schedulers.LambdaLR(opt, lambda step: step / 10),
    "cosine": lambda opt: torch_schedulers.CosineAnnealingLR(opt, 16, eta_min=1e-4),
    "restarts": lambda opt: torch_schedulers.CosineAnnealingWarmRestarts(opt, 5),
    "one cycle": lambda opt: torch_schedulers.OneCycleLR(opt, rates(opt), total_steps=17),
    "one cycle, one rate": lambda opt: torch_schedulers.OneCycleLR(opt, 0.01, total_steps=17),
    "cyclic": lambda opt: torch_schedulers.CyclicLR(opt, rates(opt), rates(opt, 3), step_size_up=4),
    "plateau": lambda opt: torch_schedulers.ReduceLROnPlateau(opt, "max", patience=0, min_lr=rates(opt, 0.05)),
    "sequential": lambda opt: torch_schedulers.SequentialLR(
        opt, [torch_schedulers.LinearLR(opt, 0.1, total_iters=4), torch_schedulers.CosineAnnealingLR(opt, 12)], [4]
    ),
    "timm cosine": lambda opt: timm.scheduler.CosineLRScheduler(opt, 16, warmup_t=4, warmup_lr_init=1e-6),
    "timm step": lambda opt: timm.scheduler.StepLRScheduler(opt, 4, 0.5, warmup_t=3),
}


class Grouped(Toy):
    def __init__(self, multiplier, scheduler="step"):
        super().__init__()
        self.multiplier, self.scheduler = multiplier, scheduler

    def configure_optimizers(self):
        head = [{"params": [each], "lr": 0.01 * self.multiplier} for each in self.head.parameters()]
        optimizer = torch.optim.SGD([{"params": self.body.parameters()}, *head], lr=0.01, momentum=0.9)
        return [optimizer], [{"scheduler": SCHEDULERS[self.scheduler](optimizer), "interval": "step", "monitor": "one"}]

    def training_step(self, batch, batch_idx):
        self.log("one", 1.0)
        return super().training_step(batch, batch_idx)

    def lr_scheduler_step(self, scheduler, metric):
        if self.scheduler.startswith("timm"):
            scheduler.step(self.global_step)
        else:
            super().lr_scheduler_step(scheduler, metric)


def curve(module, *callbacks, epochs=2, **resume):
    seen = []
    record = L.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=lambda *args: seen.append(rates(args[2])))
    run = trainer(*callbacks, record, max_epochs=epochs)
    run.fit(module, loader(), **resume)
    run.save_checkpoint("end.ckpt")
    return seen


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_curve_is_that_of_an_optimiser_built_without_the_multiplier(scheduler):
    disabled = curve(Grouped(10, scheduler), RGCHeadInit(disable_head_lr_multiplier=True))
    assert disabled == curve(Grouped(1, scheduler))


def test_by_default_the_optimiser_is_the_users():
    assert curve(Grouped(10), RGCHeadInit()) == curve(Grouped(10))


def test_it_holds_on_a_resume_and_a_second_fit():
    module, callback = Grouped(10, "lambda"), RGCHeadInit(disable_head_lr_multiplier=True)
    curve(module, callback, epochs=1)
    resumed = curve(Grouped(10, "lambda"), RGCHeadInit(disable_head_lr_multiplier=True), ckpt_path="end.ckpt")
    expected = curve(Grouped(1, "lambda"))
    assert resumed == expected[8:]
    assert curve(module, callback) == expected


def test_a_backbone_with_several_rates_is_refused():
    module = Toy()
    groups = [{"params": [each], "lr": 0.1**index} for index, each in enumerate(module.parameters())]
    module.configure_optimizers = lambda: torch.optim.SGD(groups)
    weight = module.head.weight.clone()
    with pytest.raises(HeadInitError, match="several learning rates"):
        curve(module, RGCHeadInit(disable_head_lr_multiplier=True))
    assert torch.equal(module.head.weight, weight)


def test_a_multiplier_that_comes_back_by_hand_is_reported():
    class ByHand(Grouped):
        def on_train_batch_end(self, *args):
            self.optimizers().param_groups[1]["lr"] = 1.0

    with pytest.warns(UserWarning, match="cannot reach it"):
        curve(ByHand(10), RGCHeadInit(disable_head_lr_multiplier=True))
