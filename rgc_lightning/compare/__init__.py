"""RAND against RGC on the same data, split, batches and seeds."""

from rgc_lightning.compare.demo import demo
from rgc_lightning.compare.study import compare

__all__ = ["compare", "demo"]
