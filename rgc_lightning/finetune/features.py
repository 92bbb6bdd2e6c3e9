"""What a frozen backbone gives its head, computed once for each image file."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import timm
import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor

from rgc_lightning.capture.state import restoring
from rgc_lightning.console import progress, say
from rgc_lightning.devices import is_host, send
from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.finetune.datamodule import ImageDataModule
from rgc_lightning.finetune.network import head_names
from rgc_lightning.images.dataset import ImageSet
from rgc_lightning.images.feature_cache import FeatureCache
from rgc_lightning.layers.multi_depth import MultiDepthClassifier

_BATCHES_ON_DEVICE = 64  # between two waits for it
_HOST_PIXELS = 2**20  # in a batch; on a CPU, larger ones overflow its caches and take up to 1.7 times as long


class Features:
    """The features of the evaluation crops in `datasets`: all depths of a multi-depth network, else its last layer.

    Attributes:
        cache: What is known so far. `save` keeps it for later runs.
        computed: How many images have gone through the backbone.
        seconds: How long that took.
    """

    def __init__(
        self, model: ImageClassifier, data: ImageDataModule, datasets: Sequence[ImageSet], precision: Precision
    ) -> None:
        self._model, self._data, self._precision = model, data, precision
        self.computed, self.seconds = 0, 0.0
        network: Any = model.network
        backbone = network.backbone if isinstance(network, MultiDepthClassifier) else network
        self.width = len(network.scale) if backbone is not network else network.head_hidden_size
        architecture = backbone.pretrained_cfg["architecture"], model.hparams["backbone_args"], timm.__version__
        inputs = asdict(model.preprocessing), datasets[0].view.key, datasets[0].view.decoding
        arithmetic = precision.precision, model.device.type
        parts = [type(part).__qualname__ for part in (model, data, *network.modules())]  # a subclass may swap a layer
        key = architecture, parts, getattr(network, "depths", None), _digest_of_weights(backbone), inputs, arithmetic
        self.cache = FeatureCache(data.cache_dir, key, torch.cat([each.digests for each in datasets]).numpy())

    def of(self, dataset: ImageSet, indices: Sequence[int]) -> Tensor:
        """Return the features [N, D] of the images at `indices`, on the CPU."""
        self.compute(dataset, indices)
        return torch.from_numpy(self.cache.read(dataset.digests[list(indices)].tolist()))

    def compute(self, dataset: ImageSet, indices: Sequence[int], label: str | None = None) -> None:
        """Run the backbone on those images that the cache lacks, under a progress bar if there is a `label`."""
        digests = dataset.digests[list(indices)].tolist()
        missing = {digest: index for digest, index in zip(digests, indices, strict=True) if digest not in self.cache}
        if not missing:
            return
        size = self._data.batch_size
        if is_host(self._model.device):
            size = min(size, max(8, _HOST_PIXELS // self._model.preprocessing.size**2))
        batches, pending = torch.tensor([*missing.values()]).split(size), list[Tensor]()
        waiting, started = iter(missing), time.perf_counter()

        def collect() -> None:
            rows = torch.cat(pending or [torch.zeros(0)]).float().cpu().numpy()
            self.cache.added |= {next(waiting): row for row in rows}
            self.computed += len(rows)
            pending.clear()

        with self._frozen():
            try:
                for batch in progress(batches, label, unit="batches") if label else batches:
                    pixels = send(dataset.pixels(batch.tolist()), self._model.device)
                    pending.append(self._run(self._model.preprocessing.normalise(pixels)))
                    if len(pending) == _BATCHES_ON_DEVICE:
                        collect()
            finally:
                collect()  # after Ctrl-C too, so that the next run goes on from here
        self.seconds += time.perf_counter() - started

    def save(self) -> None:
        try:
            if not self.cache.save(int(self._data.cache_gb * 1e9), self._data.cache_files) and self._data.cache_gb:
                say("The features do not fit in the cache, so they are not kept. --data.cache_gb sets its size.")
        except OSError as error:  # the run must not be lost to it
            say(f"The features could not be cached: {error}")

    def _run(self, images: Tensor) -> Tensor:
        network: Any = self._model.network
        images = self._precision.convert_input(images)
        if isinstance(network, MultiDepthClassifier):
            return network.forward_features(images, all_depths=True)
        return network.forward_head(network.forward_features(images), pre_logits=True).flatten(1)

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        network = self._model.network
        with restoring(map(vars, network.modules())), torch.no_grad(), self._precision.forward_context():
            network.eval()
            yield


def _digest_of_weights(backbone: Any) -> str:
    """Leave out the classifier, which is random and has no bearing on the features."""
    heads = tuple(f"{name}." for name in head_names(backbone))
    digest = hashlib.sha256()
    for name, value in backbone.state_dict().items():
        if not name.startswith(heads):
            digest.update(name.encode())
            digest.update(value.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
