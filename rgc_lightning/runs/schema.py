"""The names, types and defaults of the settings, which come from the signatures of the classes that take them."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import yaml
from jsonargparse import ArgumentParser, Namespace

from rgc_lightning.runs.settings import DEFAULT_PROJECT, DEFAULT_ROOT, PRESETS, Settings, flatten

Classes = dict[str, Any]  # "model_class" and "datamodule_class", to use where the settings name none
Resolver = Callable[[str], Any]  # from an import path to a class

BUILT_IN = {
    "ImageClassifier": "rgc_lightning.finetune.ImageClassifier",
    "ImageDataModule": "rgc_lightning.finetune.ImageDataModule",
    "ObjectDetector": "rgc_lightning.detection.ObjectDetector",
    "DetectionDataModule": "rgc_lightning.detection.DetectionDataModule",
    "GatedSoftmaxClassifier": "rgc_lightning.gated_softmax.classifier.GatedSoftmaxClassifier",
    "PixelDataModule": "rgc_lightning.gated_softmax.data.PixelDataModule",
}
_BASES = {"model": "lightning.LightningModule", "data": "lightning.LightningDataModule"}
_TRAINER_DEFAULTS = {
    "trainer.default_root_dir": DEFAULT_ROOT,
    "trainer.devices": 1,
    "trainer.enable_model_summary": False,
    "trainer.log_every_n_steps": 10,
}
_PYTHON_ONLY = {"reference", "dataloader", "get_labels", "forward"}  # arguments of RGCHeadInit


def named_class(settings: Settings, section: str, resolve: Resolver = pkgutil.resolve_name) -> Any:
    """Return the class that `settings` name for "model" or "data", or None. The parser reports a wrong name."""
    name: str = settings.get(f"{section}.class_path", "")
    with suppress(ImportError, AttributeError, ValueError):
        return resolve(BUILT_IN.get(name, name)) if name else None
    return None


def choose_classes(settings: Settings, classes: Classes, resolve: Resolver = pkgutil.resolve_name) -> Classes:
    """Return the model's class and the data's: the one named, else the one in `classes`, else the default."""
    model = named_class(settings, "model", resolve) or classes.get("model_class")
    model = model or resolve(BUILT_IN["ImageClassifier"])
    data = named_class(settings, "data", resolve) or classes.get("datamodule_class")
    data = data or getattr(model, "data_class", None) or resolve(BUILT_IN["ImageDataModule"])
    return {"model_class": model, "datamodule_class": data}


def create_parser(
    settings: Settings, classes: Classes, resolve: Resolver = pkgutil.resolve_name, **options: Any
) -> ArgumentParser:
    """Return the parser that LightningCLI would build for the classes in `settings`, with this package's own flags."""
    parser = ArgumentParser(exit_on_error=False, **options)
    parser.add_argument("-c", "--config", action="config", help="A YAML or JSON file of settings. It may be repeated.")
    parser.add_argument("--preset", type=str | None, help=f"Built-in settings: {' or '.join(PRESETS)}.")
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="The seed, or true for a random one.")
    parser.add_argument("--ckpt_path", type=str | None, help='A checkpoint, a run\'s folder, "last" or "best".')
    parser.add_argument(
        "--init",
        type=Literal["rgc", "rand", "model"],
        default="rgc",
        help="How the head starts: rgc solves it, rand is random, and model leaves it as the model built it.",
    )
    parser.add_argument(
        "--backbones", nargs="+", help="For solve: timm models to rank, or auto for a short list. The best is kept."
    )
    parser.add_argument(
        "--wandb",
        type=str | None,
        nargs="?",
        const=DEFAULT_PROJECT,
        help=f"Log to Weights & Biases, in this [ENTITY/]PROJECT or in {DEFAULT_PROJECT}.",
    )
    parser.add_argument("--group", type=str | None, help="The run's group in W&B.")
    parser.add_argument("--arm", type=str | None, help="What W&B groups the run by; --init if left out.")

    lenient: dict[str, Any] = {"fail_untyped": False, "sub_configs": True}
    parser.add_class_arguments(resolve("lightning.Trainer"), "trainer", instantiate=False, **lenient)
    parser.set_defaults(_TRAINER_DEFAULTS)
    for (section, base), cls in zip(_BASES.items(), choose_classes(settings, classes, resolve).values(), strict=True):
        # A class is open to choice only where one is named, which keeps config.yaml flat elsewhere.
        if f"{section}.class_path" in settings:
            parser.add_subclass_arguments(resolve(base), section, fail_untyped=False, required=True)
        else:
            parser.add_class_arguments(cls, section, **lenient)
    parser.add_class_arguments(resolve("rgc_lightning.callback.RGCHeadInit"), "rgc", skip={*_PYTHON_ONLY}, **lenient)
    return parser


def settings_of(parser: ArgumentParser, parsed: Namespace) -> Settings:
    return flatten(yaml.safe_load(parser.dump(parsed, skip_unset=False)))
