"""The classification and box layers of object detectors. No detector's library is imported until a model holds one."""

from rgc_lightning.tasks.detection import detr, torchvision  # noqa: F401  (defining an adapter registers it)
from rgc_lightning.tasks.detection.adapter import DetectorAdapter

__all__ = ["DetectorAdapter"]
