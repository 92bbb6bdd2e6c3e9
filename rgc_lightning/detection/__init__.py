"""Fine-tune an object detector on COCO JSON or VOC XML."""

from rgc_lightning.detection.data.module import DetectionDataModule
from rgc_lightning.detection.detector import ObjectDetector

__all__ = ["DetectionDataModule", "ObjectDetector"]
