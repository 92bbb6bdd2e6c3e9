"""The one way through: find the heads, stream, solve, verify and write. Nothing here imports Lightning."""

from rgc_lightning.errors import HeadInitError
from rgc_lightning.heads.init_head import init_head
from rgc_lightning.heads.solve import HeadReport
from rgc_lightning.tasks.detection import DetectorAdapter

__all__ = ["DetectorAdapter", "HeadInitError", "HeadReport", "init_head"]
