"""Find a model's head, capture its input, and write the solved head. Nothing here imports Lightning."""

from rgc_lightning.capture.errors import HeadInitError
from rgc_lightning.heads.detectors import DetectorAdapter
from rgc_lightning.heads.init_head import init_head
from rgc_lightning.heads.report import HeadReport

__all__ = ["DetectorAdapter", "HeadInitError", "HeadReport", "init_head"]
