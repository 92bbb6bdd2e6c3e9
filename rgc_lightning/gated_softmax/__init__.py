"""Memisevic's gated softmax classifier. Its Lightning classes are in `.classifier` and `.data`."""

from rgc_lightning.gated_softmax.layer import GatedSoftmax

__all__ = ["GatedSoftmax"]
