"""Small images of coloured boxes, their annotations, and tiny detectors to train on them."""

import json
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image, ImageDraw

from tests.photos import COLOURS

TINY = {
    "faster_rcnn": {
        "backbone": "test_resnet",
        "fpn_channels": 64,
        "network_args": {"rpn_post_nms_top_n_train": 16, "rpn_post_nms_top_n_test": 16},
    },
    "fcos": {"backbone": "test_resnet", "fpn_channels": 64, "network_args": {"score_thresh": 0.01}},
    "retinanet": {"backbone": "test_resnet", "fpn_channels": 64, "network_args": {"score_thresh": 0.001}},
    "detr": {
        "network_args": {
            "backbone_config": {"model_type": "timm_backbone", "backbone": "test_resnet", "out_indices": [4]},
            **{"d_model": 16, "num_queries": 6, "encoder_layers": 1, "decoder_layers": 1},
            **{"encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
        }
    },
}


def tiny_flags(architecture):
    """Return the flags that shrink a detector, which the command line must have named before."""
    model = {"pretrained": False, **TINY[architecture]}
    return [
        *(f"--model.{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in model.items()),
        *("--data.image_size=64", "--trainer.max_epochs=1", "--trainer.precision=32-true"),
        *("--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"),
    ]


def scene(path, boxes, size=(96, 64)):
    """Save an image of `boxes`, which are pairs of a name and corners. A name that is no colour is drawn red."""
    image = Image.new("RGB", size, "grey")
    for name, (left, top, right, bottom) in boxes:
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), COLOURS.get(name, COLOURS["red"]))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def scenes(folder, count=10, names=("red", "blue"), seed=0):
    """Save images with a box of each name, but none in the first, and return the boxes by file name."""
    random, drawn = np.random.default_rng(seed), {}
    for number in range(count):
        starts = (random.integers(0, 16, (len(names), 2)) * (1, 2)).tolist()
        boxes = [
            (name, (48 * at + x, y, 48 * at + x + 30, y + 30))
            for at, (name, (x, y)) in enumerate(zip(names, starts, strict=True))
        ]
        drawn[f"{number}.png"] = boxes if number else []
        scene(Path(folder, f"{number}.png"), drawn[f"{number}.png"])
    return drawn


def coco(drawn, size=(96, 64), ids=None):
    ids = ids or {name: 7 * at + 3 for at, name in enumerate(sorted({n for each in drawn.values() for n, _ in each}))}
    return {
        "images": [{"id": at, "file_name": name, "width": size[0], "height": size[1]} for at, name in enumerate(drawn)],
        "annotations": [
            {"image_id": at, "category_id": ids[name], "bbox": [left, top, right - left, bottom - top]}
            for at, boxes in enumerate(drawn.values())
            for name, (left, top, right, bottom) in boxes
        ],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
    }


def voc(filename, boxes, size=(96, 64)):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{escape(name)}</name><bndbox>{corners.format(*box)}</bndbox></object>" for name, box in boxes
    )
    shape = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{shape}{objects}</annotation>"


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def coco_folder(root="data", **settings):
    save(f"{root}/boxes.json", coco(scenes(f"{root}/images", **settings)))
    return Path(root)
