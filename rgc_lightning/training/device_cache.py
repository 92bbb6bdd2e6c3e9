"""Keep decoded images in the accelerator's spare memory, for as long as training can spare it."""

from collections.abc import Callable
from typing import Any, override

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from rgc_lightning.console import say
from rgc_lightning.devices import free_memory
from rgc_lightning.images.datamodule import SplitDataModule
from rgc_lightning.images.dataset import DecodedSet

_SHARE = 0.5  # of the spare memory; the rest is for steps that are larger than the first ones
_STEPS_TO_PEAK = 2  # the second step is the first to hold both the activations and the optimiser's state


class DeviceCache(Callback):
    """Gives the data sets of a `fit` room on the device, once training has reserved what it needs.

    A step that runs out of memory is repeated without them. That is impossible with several ranks or accumulated
    gradients, so such runs always read the memory map.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._held: list[DecodedSet] = []

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = 0

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._steps += 1
        data = trainer.datamodule  # type: ignore[attr-defined]
        can_repeat = trainer.world_size == trainer.accumulate_grad_batches == 1 and pl_module.automatic_optimization
        if self._steps == _STEPS_TO_PEAK and can_repeat and isinstance(data, SplitDataModule):
            room = int(_SHARE * free_memory(pl_module.device))
            for dataset in map(data.dataset, ("train", "val")):
                if taken := dataset.cache_on_device(room):
                    self._held.append(dataset)
                    room -= taken

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    def run[T](self, step: Callable[[], T]) -> T:
        """Run a `step` that clears its own gradients. If it runs out of memory, free the images and run it again."""
        try:
            return step()
        except torch.OutOfMemoryError:
            if not self._held:
                raise
        # Outside the handler, whose traceback keeps the failed step's activations alive.
        self._release()
        say("Training needs the GPU memory that cached the images. They are now read from the disk cache.")
        return step()

    def _release(self) -> None:
        while self._held:
            self._held.pop().free_device_cache()
