"""Section 5.1: how far the classes' covariances lie from their mean, over a training run.

python -m benchmarks.paper.covariances --data DATA
"""

import lightning as L
import torch

from benchmarks.measuring import data_folder, record
from benchmarks.splits import images_of
from benchmarks.training import trainer_for
from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.gaussian import class_covariance_distances

STEPS = (0, 10, 25, 50, 100, 200, 300, 400)


class DistanceCurve(L.Callback):
    def __init__(self, case):
        self.case = case

    def on_train_start(self, trainer, pl_module):
        self.measure(trainer, pl_module.network)

    def on_train_batch_end(self, trainer, pl_module, *args):
        if trainer.global_step in STEPS:
            self.measure(trainer, pl_module.network)

    @torch.no_grad()
    def measure(self, trainer, network):
        network.eval()
        loader = trainer.datamodule.test_dataloader()
        rows = torch.cat([network.forward_head(network.forward_features(x), pre_logits=True) for x, _ in loader])
        network.train()
        distances = class_covariance_distances(rows, loader.dataset.targets)
        case = f"covariances, {self.case}, step {trainer.global_step}"
        record("paper", case, mean=float(distances.mean()), deviation=float(distances.std()))


if __name__ == "__main__":
    images = images_of(data_folder(__doc__), "rsscn7", 64, batch_size=32)
    for case, pretrained in (("from scratch", False), ("fine-tuned", True)):
        L.seed_everything(0, verbose=False)
        model = ImageClassifier("resnet18", pretrained=pretrained, lr=1e-3, rebase_bn=False, solve_again=False)
        callbacks = [*([RGCHeadInit()] if pretrained else []), DistanceCurve(case)]
        trainer_for(model, max_steps=STEPS[-1], limit_val_batches=0, callbacks=callbacks).fit(model, images)
