"""The checkpoint format, and reading and writing it."""

import pickle
import platform
import struct
import zipfile
from pathlib import Path
from typing import Any, override

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rgc_lightning.output.atomic import replacing

FORMAT_VERSION = 2
METADATA_KEY = "rgc_lightning"
_UNSTATED_KIND = "rgc_lightning.finetune.ImageClassifier"  # format 1 may leave `kind` out


def kind_of(checkpoint: dict[str, Any]) -> str | None:
    """Return the import path of the built-in model that wrote `checkpoint`, itself or through a subclass."""
    return checkpoint[METADATA_KEY].get("kind", _UNSTATED_KIND) if METADATA_KEY in checkpoint else None


def check_format(checkpoint: dict[str, Any]) -> None:
    version = checkpoint.get(METADATA_KEY, {}).get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format {version}, but this release stops at {FORMAT_VERSION}. Upgrade rgc-lightning."
        )


def read_tensors(path: str | Path) -> Any:
    """Load a torch file onto the CPU without running any code in it."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"The checkpoint {path} does not exist, or is not a file.")
    # Mapped tensors are read only when used. But Windows cannot replace a mapped file, as a resume does with last.ckpt.
    mmap = platform.system() != "Windows" and zipfile.is_zipfile(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, OSError, EOFError, LookupError, ValueError, struct.error, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} is not a checkpoint of plain tensors, or is damaged. If it is in the format from before torch 1.6 "
            "and you trust it, load it with weights_only=False and save it again."
        ) from error


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    checkpoint = read_tensors(path)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError(f"{path} is not a Lightning checkpoint. Give bare weights to `fit` with --model.weights.")
    check_format(checkpoint)
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning writes to the system's temporary folder, from where the move to another disk is a slow copy."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as partial:
            torch.save(checkpoint, partial)
