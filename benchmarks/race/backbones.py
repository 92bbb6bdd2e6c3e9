"""The validation accuracy and the seconds of `solve` with several backbones. It resumes from its results.

OMP_NUM_THREADS=1 taskset -c 0 python -m benchmarks.race.backbones --data DATA
"""

from functools import partial
from itertools import product

from benchmarks.measuring import data_folder, record, recorded
from benchmarks.race.cells import Cell
from benchmarks.race.entries import Track, timed

NETWORKS = ("MobileNetV3", "EfficientNet-B0", "ResNet-18", "ViT-Tiny", "ResNet-50", "ConvNeXt-Tiny", "DINOv2 ViT-S")
CANDIDATES = [*product(NETWORKS, [224]), ("DINOv2 ViT-S", 126), ("DINOv2 ViT-S", 168)]

if __name__ == "__main__":
    data = data_folder(__doc__)
    for (network, size), dataset in product(CANDIDATES, ("flowers102", "grocery81", "rsscn7")):
        if str(cell := Cell(dataset, network, size)) not in recorded("backbones"):
            track = Track(data, cell)
            model, seconds = timed(partial(track.ours, {"preset": "solve"}))
            record("backbones", str(cell), **seconds, accuracy=track.score(model, "val")["accuracy"])
