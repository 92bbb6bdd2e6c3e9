"""RAND against RGC on the same data, split, batches and seeds."""

from rgc_lightning.compare.bundled import demo
from rgc_lightning.compare.study import compare

__all__ = ["compare", "demo"]
