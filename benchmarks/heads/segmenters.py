"""`RGCHeadInit()` with no arguments on the segmentation models of torchvision and segmentation_models_pytorch.

python -m benchmarks.heads.segmenters --data DATA

Each gets 32 CamVid frames. The figure is the training loss on 8 other frames, before and after.
"""

import contextlib
import io
from functools import partial

import lightning as L
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import models

from benchmarks.heads import camvid
from benchmarks.heads.problems import RESNET
from benchmarks.measuring import data_folder, quiet_trainer, record
from rgc_lightning import RGCHeadInit

SMP = ("Unet", "UnetPlusPlus", "FPN", "PSPNet", "DeepLabV3Plus", "Linknet", "MAnet", "Segformer", "UPerNet")
TORCHVISION = {
    "fcn_resnet50": {"aux_loss": True},
    "deeplabv3_mobilenet_v3_large": {"aux_loss": True},
    "lraspp_mobilenet_v3_large": {},
}
CROSS_ENTROPY = partial(F.cross_entropy, ignore_index=camvid.VOID)
DICE = smp.losses.DiceLoss("multiclass", ignore_index=camvid.VOID)

OTHER_LOSSES = {
    "Dice": DICE,
    "Dice and cross-entropy": lambda logits, masks: DICE(logits, masks) + CROSS_ENTROPY(logits, masks),
    "Jaccard": lambda logits, masks: smp.losses.JaccardLoss("multiclass")(logits, masks % camvid.VOID),
    "Lovasz": smp.losses.LovaszLoss("multiclass", ignore_index=camvid.VOID),
    "focal": smp.losses.FocalLoss("multiclass", ignore_index=camvid.VOID),
}


class Segmenting(L.LightningModule):
    def __init__(self, network, loss):
        super().__init__()
        self.network, self.loss = network, loss

    def training_step(self, batch, batch_idx):
        outputs = self.network(batch[0])
        if not isinstance(outputs, dict):
            return self.loss(outputs, batch[1])
        return sum((1 if name == "out" else 0.5) * self.loss(logits, batch[1]) for name, logits in outputs.items())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)  # so that the head stays as it was solved


def cases():
    settings = {"encoder_name": f"tu-{RESNET}", "encoder_weights": True, "classes": camvid.CLASSES}
    for name in SMP:
        yield f"smp {name}", getattr(smp, name)(**settings), CROSS_ENTROPY
    for name, loss in OTHER_LOSSES.items():
        yield f"smp FPN, {name}", smp.FPN(**settings), loss
    for name, arguments in TORCHVISION.items():  # whose weights do not come through timm, so the backbone is random
        network = models.get_model(name, weights_backbone=None, num_classes=camvid.CLASSES, **arguments)
        yield f"torchvision {name}", network, CROSS_ENTROPY


def main(data):
    L.seed_everything(0, verbose=False)
    frames = camvid.frames(data, "train", (64, 96))
    order = torch.randperm(len(frames))
    for case, network, loss in cases():
        module, solver = Segmenting(network, loss), RGCHeadInit(on_unsupported="skip")
        before = module.training_step(frames[order[-8:]], 0).item()
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = quiet_trainer(callbacks=[solver], max_steps=1)
            trainer.fit(module, DataLoader(Subset(frames, order[:32].tolist()), 8))
        after = module.training_step(frames[order[-8:]], 0).item()
        record("heads_segmenters", case, report=str(solver.report), loss_before=before, loss_after=after)


if __name__ == "__main__":
    main(data_folder(__doc__))
