"""`fit`, `validate` and `test` on LightningCLI, each in a folder of its own."""

from rgc_lightning.runs.command import FineTuneCLI

__all__ = ["FineTuneCLI"]
