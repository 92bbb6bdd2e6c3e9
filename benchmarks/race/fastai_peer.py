"""fastai's `fine_tune` in three cells, with our precision, crops and batch size. It needs `pip install fastai`.

OMP_NUM_THREADS=1 taskset -c 0 python -m benchmarks.race.fastai_peer --data DATA
"""

from functools import partial

import torch

from benchmarks.measuring import data_folder, record, recorded
from benchmarks.race.baseline import precision_of
from benchmarks.race.cells import BATCH_SIZE, CELLS, MIN_CROP_AREA
from benchmarks.race.entries import DEVICE, Track, timed

RATES = (2e-3, 6e-3, 2e-2)  # from fastai's default up


def fine_tune(track, epochs, lr):
    """Train the head for one epoch and then all for `epochs` - 1, without validation."""
    from fastai.vision import all as fast

    fast.set_seed(0)
    crop = fast.RandomResizedCrop(track.cell.size, min_scale=MIN_CROP_AREA)
    blocks = fast.ImageBlock, fast.CategoryBlock(track.classes)
    block = fast.DataBlock(
        blocks, get_y=fast.parent_label, splitter=fast.IndexSplitter([]), item_tfms=[crop, fast.FlipItem()]
    )
    loaders = block.dataloaders(track.splits["train"], bs=BATCH_SIZE, num_workers=0, device=DEVICE)
    learner = fast.vision_learner(loaders, track.cell.backbone, loss_func=fast.LabelSmoothingCrossEntropyFlat())
    learner.model.to(memory_format=torch.channels_last)
    is_bf16 = precision_of(track.cell) == "bf16-mixed"
    # fastai's own mixed precision is for CUDA alone.
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_bf16, cache_enabled=False)
    learner.model.forward = autocast(learner.model.forward)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(epochs - 1, lr)
    return learner.model.eval()


if __name__ == "__main__":
    data = data_folder(__doc__)
    for cell in (each for each in CELLS if each.network == "MobileNetV3" and each.size == CELLS[0].size):
        if f"{cell} | fastai, 10 | 0" not in recorded("race_fastai"):
            track = Track(data, cell)
            lr = max(RATES, key=lambda lr: track.score(fine_tune(track, 3, lr), "val")["accuracy"])
            model, seconds = timed(partial(fine_tune, track, 10, lr))
            record("race_fastai", f"{cell} | fastai, 10 | 0", **seconds, **track.score(model), lr=lr)
