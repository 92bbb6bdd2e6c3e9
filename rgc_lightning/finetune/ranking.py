"""Rank backbones by leave-one-out on the training images, and drop the clear losers early."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins import Precision

from rgc_lightning.console import say
from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.finetune.datamodule import ImageDataModule
from rgc_lightning.finetune.features import Features
from rgc_lightning.finetune.held_out import HELD_OUT
from rgc_lightning.finetune.network import head_parameters
from rgc_lightning.gaussian import Rows
from rgc_lightning.gaussian.depths import choose_scales
from rgc_lightning.gaussian.summary import places_in_class
from rgc_lightning.images.dataset import ImageSet
from rgc_lightning.images.listing import Task
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.output.spreadsheet import write_csv
from rgc_lightning.training.intervals import jackknife

RANKING = "ranking.csv"
# All under Apache-2.0.
SHORT_LIST = (
    "vit_small_patch14_dinov2.lvd142m",
    "convnext_tiny.in12k_ft_in1k",
    "resnet50.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)
_FEWEST_IMAGES, _FEWEST_OF_A_CLASS, _MOST_IMAGES = 256, 4, 8192  # of the first round, and of the last
_GROWTH = 4
# A clear loser is behind by this much, beyond two standard errors. Backbones change places by less as data is added.
_MARGIN = 0.02
_BLOCKS = 40  # of the jackknife

Builder = Callable[[str], tuple[ImageClassifier, Precision]]


@dataclass
class Candidate:
    """What is known of one backbone. `images` is how many it was last scored on, and 0 if it failed."""

    backbone: str
    images: int = 0
    score: float | None = None
    pseudo_values: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the jackknife's
    images_per_second: float | None = None  # None if all features came from the cache
    parameters: int | None = None
    licence: str | None = None
    note: str | None = None


def rank_backbones(names: Sequence[str], build: Builder, data: ImageDataModule) -> list[Candidate]:
    """Return the candidates, best first. All see the same pixels, so `build` has to give their models one crop."""
    candidates, entered = [Candidate(name) for name in dict.fromkeys(names)], {}
    for candidate in candidates:
        try:
            entered[candidate.backbone] = build(candidate.backbone)
        except Exception as error:  # a wrong name, no connection, a gated repository, or a size that it cannot take
            _skip(candidate, error)
    _race([each for each in candidates if each.backbone in entered], entered, data)
    if not any(each.images for each in candidates):
        raise ValueError(f"None of the backbones can be used. {candidates[0].backbone}: {candidates[0].note}")
    return sorted(candidates, key=lambda each: (-each.images, -(each.score or 0)))


def write_ranking(folder: Path, candidates: list[Candidate], task: Task) -> None:
    score_name = HELD_OUT[task].score_name
    header = ["backbone", score_name, "standard_error", "images", "images_per_second", "parameters", "licence", "note"]
    rows = [
        (
            each.backbone,
            each.score,
            _standard_error(each.pseudo_values) if each.images else None,
            *(each.images, each.images_per_second, each.parameters, each.licence, each.note),
        )
        for each in candidates
    ]
    write_csv(folder / RANKING, header, rows)


def _race(running: list[Candidate], entered: dict[str, Any], data: ImageDataModule) -> None:
    dataset = data.dataset("train")
    order = _even_order(dataset)[:_MOST_IMAGES]
    size = max(_FEWEST_IMAGES, _FEWEST_OF_A_CLASS * data.num_classes)
    sources = {name: Features(model, data, [dataset], precision) for name, (model, precision) in entered.items()}
    while running:
        is_last = 2 * size > len(order)
        indices = order if is_last else order[:size]
        for candidate in running:
            try:
                _score(candidate, entered[candidate.backbone][0], sources[candidate.backbone], data, indices)
            except (RuntimeError, AssertionError) as error:  # as for a size that it cannot take, or lack of memory
                _skip(candidate, error)
        running = sorted((each for each in running if each.images), key=lambda each: -(each.score or 0))
        if is_last:
            return
        for loser in (each for each in running if _is_clear_loser(each, running[0])):
            loser.note = f"dropped, {(running[0].score or 0) - (loser.score or 0):.3f} behind on these images"
            del entered[loser.backbone], sources[loser.backbone]  # to free its memory
        running = [each for each in running if not each.note]
        size = size * _GROWTH if len(running) > 1 else len(order)  # the winner's features are needed anyway


def _score(candidate: Candidate, model: Any, source: Features, data: ImageDataModule, indices: list[int]) -> None:
    dataset, network = data.dataset("train"), model.network
    try:
        source.compute(dataset, indices, candidate.backbone)
    finally:
        source.save()
    features, targets, groups = source.of(dataset, indices), dataset.targets[indices], dataset.groups[indices]
    if isinstance(network, MultiDepthClassifier):
        rows = Rows(features, targets, torch.ones_like(targets, dtype=torch.float32), groups)
        features = features * choose_scales(rows, list(network.depths.values()))
    held_out = HELD_OUT[data.task](features, targets, groups, data.class_names)
    if not held_out.are_judged.any():
        raise ValueError("There are too few images to rank backbones: no class has two, apart from copies and groups.")
    candidate.images, candidate.score = len(indices), held_out.score(range(len(indices)))
    candidate.pseudo_values = np.array(jackknife(held_out.score, range(len(indices)), groups.tolist(), _BLOCKS))
    candidate.images_per_second = round(source.computed / source.seconds, 1) if source.computed else None
    backbone = getattr(network, "backbone", network)
    head = head_parameters(network)
    candidate.parameters = sum(each.numel() for each in backbone.parameters() if each not in head)
    candidate.licence = backbone.pretrained_cfg.get("license")
    say(
        f"{candidate.backbone}: leave-one-out {held_out.score_name} {candidate.score:.3f} "
        f"± {_standard_error(candidate.pseudo_values):.3f} on {len(indices):,} images."
    )


def _even_order(dataset: ImageSet) -> list[int]:
    """Return the images in a random order in which the classes take turns in proportion to their sizes."""
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    if dataset.targets.ndim == 1:
        classes = dataset.targets[order]
        order = order[(places_in_class(classes) / classes.bincount()[classes]).argsort(stable=True)]
    return order.tolist()


def _is_clear_loser(candidate: Candidate, leader: Candidate) -> bool:
    gap = (leader.score or 0) - (candidate.score or 0)
    return gap > _MARGIN + 2 * _standard_error(leader.pseudo_values - candidate.pseudo_values)


def _standard_error(pseudo_values: np.ndarray) -> float:
    return float(pseudo_values.std(ddof=1) / np.sqrt(len(pseudo_values))) if len(pseudo_values) > 1 else math.inf


def _skip(candidate: Candidate, error: Exception) -> None:
    candidate.images, candidate.score = 0, None
    candidate.note = f"skipped: {' '.join(str(error).split())[:200] or type(error).__name__}"
    say(f"{candidate.backbone} is {candidate.note}")
