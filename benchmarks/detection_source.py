"""A stand-in for COCO weights: a torchvision detector that is pretrained on collages of other images."""

import json
import random
import tempfile
from pathlib import Path

import lightning as L
from PIL import Image, ImageDraw

from benchmarks.measuring import quiet_trainer
from rgc_lightning.detection import DetectionDataModule, ObjectDetector

SIZE, IMAGES, CLASSES, STEPS = (256, 192), 1500, 10, 1500


def write_collages(data, folder):
    """Paste CIFAR-100 images, cut to ovals of 14 to 90 pixels, onto aerial photos."""
    draws = random.Random(0)
    classes = sorted((data / "cifar100/train").iterdir())[::CLASSES]
    objects, backgrounds = [sorted(each.iterdir()) for each in classes], sorted((data / "rsscn7").rglob("*.jpg"))
    categories = [{"id": label, "name": each.name} for label, each in enumerate(classes)]
    coco = {"images": [], "annotations": [], "categories": categories}
    for number in range(IMAGES):
        image = Image.open(draws.choice(backgrounds)).resize(SIZE)
        for side in sorted((14 * 6.4 ** draws.random() for _ in range(draws.randint(3, 12))), reverse=True):
            label, shape = draws.randrange(len(classes)), [round(side * draws.uniform(0.8, 1.2)) for _ in range(2)]
            corner = [draws.randint(0, whole - part) for whole, part in zip(SIZE, shape, strict=True)]
            oval = Image.new("L", shape)
            ImageDraw.Draw(oval).ellipse([0, 0, *shape], fill=255)
            image.paste(Image.open(draws.choice(objects[label])).resize(shape), tuple(corner), oval)
            coco["annotations"].append({"image_id": number, "category_id": label, "bbox": [*corner, *shape]})
        image.save(folder / f"{number}.jpg", quality=90)
        coco["images"].append({"id": number, "file_name": f"{number}.jpg"})
    (folder / "boxes.json").write_text(json.dumps(coco))


def pretrain(data, settings, path):
    """Train `ObjectDetector(**settings)` on the collages and save it, unless `path` exists."""
    if path.exists():
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_collages(data, folder)
        L.seed_everything(0, verbose=False)
        model = ObjectDetector(**settings, lr=1e-3)
        images = DetectionDataModule(folder, image_size=SIZE[0], batch_size=2, val_fraction=0.04, cache_dir=folder)
        trainer = quiet_trainer(max_steps=STEPS, precision="bf16-mixed", check_val_every_n_epoch=STEPS)
        trainer.fit(model, images)
        print(f"{path.name}: mAP@0.5 {float(trainer.callback_metrics['val/map_50']):.3f} on held-out collages")
        trainer.save_checkpoint(path, weights_only=True)
