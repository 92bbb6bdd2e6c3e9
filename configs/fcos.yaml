# FCOS from torchvision's COCO weights. Add --model.backbone NAME to build on a timm backbone instead.
model:
  class_path: rgc_lightning.detection.ObjectDetector
  init_args:
    architecture: fcos
data:
  class_path: rgc_lightning.detection.DetectionDataModule
  init_args:
    image_size: 800
    batch_size: 4
