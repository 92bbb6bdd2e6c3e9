"""Synchronised BatchNorm for timm's networks."""

from typing import override

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from timm.layers import convert_sync_batchnorm
from torch import nn


class TimmSyncBatchNorm(LayerSync):
    """Keeps the activation inside timm's `BatchNormAct2d`, which `Trainer(sync_batchnorm=True)` silently drops."""

    def __init__(self) -> None:
        self._originals: dict[str, nn.Module] = {}

    @override
    def apply(self, model: nn.Module) -> nn.Module:
        before = dict(model.named_modules(remove_duplicate=False))
        model = convert_sync_batchnorm(model)
        self._originals = {name: part for name, part in before.items() if model.get_submodule(name) is not part}
        return model

    @override
    def revert(self, model: nn.Module) -> nn.Module:
        while self._originals:
            name, original = self._originals.popitem()
            synced = model.get_submodule(name)
            for key, tensor in (*synced.named_parameters(recurse=False), *synced.named_buffers(recurse=False)):
                setattr(original, key, tensor)
            model.set_submodule(name, original.train(synced.training))
        return model


def use_timm_sync_batchnorm(trainer: Trainer) -> None:
    """Replace the conversion that `sync_batchnorm=True` chose. A plugin of the user's own stays."""
    if type(getattr(trainer.strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
        trainer.strategy._layer_sync = TimmSyncBatchNorm()  # type: ignore[attr-defined]
