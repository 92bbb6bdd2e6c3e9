"""Table 3: Flowers-102 before the first step and after the last.

python -m benchmarks.paper.table3 --data DATA
"""

import lightning as L

from benchmarks.measuring import data_folder, record
from benchmarks.splits import images_of
from benchmarks.starts.trials import STARTS
from benchmarks.training import score, trainer_for
from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier


def accuracy_after(images, start, epochs):
    L.seed_everything(0, verbose=False)
    multiplier, options = STARTS[start]
    model = ImageClassifier("resnet18", head_lr_multiplier=multiplier)
    callbacks = [] if options is None else [RGCHeadInit(**options)]
    trainer_for(model, max_epochs=epochs, limit_val_batches=0, callbacks=callbacks).fit(model, images)
    return score(model, images, "test")


if __name__ == "__main__":
    images = images_of(data_folder(__doc__), "flowers102", 160)
    for start in ("rgc", "paper", "rand10"):
        record("paper", f"table 3, {start}", **{f"epoch_{n}": accuracy_after(images, start, n) for n in (0, 10)})
