"""`solve --backbones`: build each candidate as the run would, and rank them."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision

from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.finetune.ranking import SHORT_LIST, Candidate, rank_backbones
from rgc_lightning.images.preprocessing import Preprocessing
from rgc_lightning.images.spec import InputSpec
from rgc_lightning.runs.settings import Settings


def with_common_crop(model: ImageClassifier) -> ImageClassifier:
    """Give `model` the crop that all candidates share, so that one decoding serves them and the winner's solve."""
    own, size = model.preprocessing, model.hparams["image_size"] or Preprocessing.size
    model.preprocessing = Preprocessing(size, mean=own.mean, std=own.std)
    return model


def rank(
    settings: Settings, create: Callable[[str], Any], data: ImageDataModule, devices: list[torch.device]
) -> list[Candidate]:
    """Rank the backbones that `settings` list. `create` takes one's name to its model, before the network is built."""
    if len(devices) > 1 or settings["trainer.num_nodes"] > 1:
        raise ValueError("--backbones runs on one device. Leave out --trainer.devices.")
    if settings["model.weights"]:
        raise ValueError("--model.weights are those of one backbone, so --backbones cannot apply to them.")

    def build(name: str) -> tuple[ImageClassifier, Precision]:
        model = with_common_crop(create(name))
        model.build_for(data)
        options = {key: settings[f"trainer.{key}"] for key in ("accelerator", "devices")}
        precision: Any = settings["trainer.precision"] or model.best_precision(devices[0])
        plugin = Trainer(**options, precision=precision, logger=False).precision_plugin
        plugin.convert_module(model.to(devices[0]))
        model.choose_attention(plugin.precision)
        return model, plugin

    data.augment = False  # with no Trainer, it cannot tell that nothing trains
    data.configure(InputSpec(preprocessing=Preprocessing(settings["model.image_size"] or Preprocessing.size)))
    data.prepare_data()  # here, so that a fault in the data is not taken for a backbone's
    names = [each for name in settings["backbones"] for each in (SHORT_LIST if name == "auto" else [name])]
    return rank_backbones(names, build, data)
