"""What a run adds when it trains nothing: cached features, and the list of suspect labels."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, override

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import patched_method
from rgc_lightning.console import say
from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.finetune.datamodule import ImageDataModule
from rgc_lightning.finetune.features import Features
from rgc_lightning.finetune.held_out import HELD_OUT
from rgc_lightning.finetune.network import head_names
from rgc_lightning.images.dataset import ImageSet
from rgc_lightning.layers.multi_depth import MultiDepthClassifier
from rgc_lightning.output.spreadsheet import write_csv
from rgc_lightning.tasks.multi_depth import most_rows
from rgc_lightning.tasks.task import Options

SUSPECTS = "suspects.csv"


class SolveOnly(Callback):
    """Feeds the solve and the validation with cached features, and writes suspects.csv from the same ones.

    Args:
        folder: The run's.
        options: Those of the `RGCHeadInit` that follows this callback.
    """

    def __init__(self, folder: Path, options: Options) -> None:
        self._folder, self._options = folder, options
        self._undo = ExitStack()
        self._shared: set[int] = set()  # the digests whose features every rank has

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        data: ImageDataModule = trainer.datamodule  # type: ignore[attr-defined]
        network, train, val = pl_module.network, data.dataset("train"), data.dataset("val")
        self._label = "Features" if trainer.progress_bar_callback else None
        self._ranks = Ranks(trainer.world_size > 1, pl_module.device)
        self._features = features = Features(pl_module, data, [train, val], trainer.precision_plugin)
        if trainer.is_global_zero:
            self._undo.callback(features.save)

        most, asked = most_rows(features.width), self._options.max_samples
        read = min(len(train), most if asked == "auto" else asked or len(train))
        self._counts = {train: min(read, most), val: min(len(val), most)}  # of the images whose features are kept
        if head := self._head_of(pl_module, data):
            if cached := sum(digest in features.cache for each in (train, val) for digest in each.digests.tolist()):
                say(f"The features of {cached:,} of {len(train) + len(val):,} images are cached.")
            whole = network.forward
            self._undo.enter_context(patched_method(network, "forward", lambda x: (head if x.ndim == 2 else whole)(x)))
            for dataset, wanted in ((train, read), (val, len(val))):
                if len(dataset) == self._counts[dataset]:  # at once, or a few new images would make many small batches
                    self._compute(dataset)
                if wanted <= most:
                    dataset.substitute = partial(features.of, dataset)
                    self._undo.callback(setattr, dataset, "substitute", None)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        with self._undo:
            self._share()
            chosen = {dataset: self._compute(dataset) for dataset, count in self._counts.items() if count}
            if trainer.is_global_zero:
                self._write_suspects(pl_module, trainer.datamodule, chosen)  # type: ignore[attr-defined]
        del self._features, self._counts

    @override
    def on_exception(self, *args: Any) -> None:
        self._undo.close()

    def _head_of(self, model: ImageClassifier, data: ImageDataModule) -> Callable[[Tensor], Tensor] | None:
        """Return what takes features to the network's outputs, unless something else may need the images."""
        network: Any = model.network
        is_stock = type(model) is ImageClassifier and type(data) is ImageDataModule
        if not is_stock or model.hparams["mixup"] or model.hparams["cutmix"] or self._options.norm_stats != "running":
            return None
        if isinstance(network, MultiDepthClassifier):
            return network.forward_head
        head, *others = map(network.get_submodule, head_names(network))
        return head if isinstance(head, nn.Linear) and not others else None

    def _compute(self, dataset: ImageSet) -> list[int]:
        """Choose the images to keep the features of, those that have them first, and give every rank all of them."""
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist()
        digests = dataset.digests.tolist()
        order.sort(key=lambda index: digests[index] not in self._features.cache)
        chosen = sorted(order[: self._counts[dataset]])
        self._ranks.each(
            lambda: self._features.compute(dataset, chosen[self._ranks.index :: self._ranks.size], self._label)
        )
        self._share()
        return chosen

    def _share(self) -> None:
        added = self._features.cache.added
        for theirs in self._ranks.gather({digest: added[digest] for digest in added.keys() - self._shared}):
            added |= theirs
        self._shared = set(added)

    def _write_suspects(self, model: ImageClassifier, data: ImageDataModule, chosen: dict[ImageSet, list[int]]) -> None:
        samples = [dataset.samples[index] for dataset, indices in chosen.items() for index in indices]
        if len(samples) < sum(map(len, chosen)):
            say(f"{SUSPECTS} covers the {len(samples):,} images that were read.")
        features = torch.cat([self._features.of(*each) for each in chosen.items()])
        if isinstance(model.network, MultiDepthClassifier):
            scale = model.network.scale.cpu().float()
            features = features[:, scale != 0].mul_(scale[scale != 0])
        targets = torch.cat([dataset.targets[indices] for dataset, indices in chosen.items()])
        held_out = HELD_OUT[data.task](features, targets, data.groups_of(samples), model.label_names)
        rows = [(samples[row].path, samples[row].label, label, chance) for row, label, chance in held_out.suspects()]
        if memorised := data.memorised:
            rows = [row for row in rows if row[0] not in memorised]
            say(
                f"The backbone was fine-tuned on {len(memorised):,} of these images. That flatters the held-out score, "
                f"and hides wrong labels, so {SUSPECTS} leaves them out. To check them, solve without --model.weights."
            )
        write_csv(self._folder / SUSPECTS, ["path", "label", "suggested", "probability"], rows)
