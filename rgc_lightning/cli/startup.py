"""Import the slow libraries."""

import atexit
import gc
import importlib
import logging
import os
import sys
import warnings

# Lightning's advice on things that are deliberate here.
_NEEDLESS_WARNINGS = (
    r".*does not have many workers",
    r".*module\(s\) in eval mode at the start of training",
    r".*is smaller than the logging interval",
    r"Total length of `list` across ranks is zero",
    r"Using `DistributedSampler` with the dataloaders",
    r"Be aware that when using `ckpt_path`",
    r".*isinstance\(treespec, LeafSpec\)",
    r"You have overridden `on_before_batch_transfer`",
    r".*is not supported by the model summary",
)


def import_libraries(announce: bool = True) -> None:
    """Import Lightning and timm, and silence their routine messages. Without `announce`, stdout is left empty."""
    if "lightning" not in sys.modules:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print("Loading PyTorch...", file=sys.stdout if announce else sys.stderr, flush=True)
        # The collector would spend a third of a short command on the libraries' objects, which are never garbage.
        gc.disable()
        importlib.import_module("lightning")
        importlib.import_module("timm")
        gc.freeze()
        gc.enable()
        if "triton" in sys.modules:  # at exit, its bindings would report their frozen objects as leaks
            atexit.register(gc.unfreeze)
    importlib.import_module("lightning.pytorch.cli")  # it teaches jsonargparse about torch's classes
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("torch.onnx", "transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")  # damaged EXIF tags
