# DETR from its COCO weights. It needs the `detr` extra.
model:
  class_path: rgc_lightning.detection.ObjectDetector
  init_args:
    architecture: detr
data:
  class_path: rgc_lightning.detection.DetectionDataModule
  init_args:
    image_size: 800
    batch_size: 4
