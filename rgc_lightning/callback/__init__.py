"""`RGCHeadInit`: when to solve, from which data, and what else in a Trainer has to know."""

from rgc_lightning.callback.head_init import RGCHeadInit

__all__ = ["RGCHeadInit"]
