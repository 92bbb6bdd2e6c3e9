"""Feature rows and labels from object detectors. No detector's library is imported until a model holds one."""

from rgc_lightning.heads.detectors.adapter import DetectorAdapter

__all__ = ["DetectorAdapter"]
