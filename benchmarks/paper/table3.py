"""Table 3: Flowers-102 before the first step and after the last.

python -m benchmarks.paper.table3 --data DATA
"""

import lightning as L

from benchmarks.measuring import data_folder, record
from benchmarks.splits import images_of
from benchmarks.training import score, trainer_for
from rgc_lightning import RGCHeadInit
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.runs.settings import PRESETS, nest

# The head's multiplier, and the callback's options if there is a callback.
STARTS = {"rgc": (None, {}), "paper": (1, nest(PRESETS["paper"])["rgc"]), "rand10": (10, None)}


def accuracy_after(images, start, epochs):
    L.seed_everything(0, verbose=False)
    multiplier, options = STARTS[start]
    model = ImageClassifier("resnet18", head_lr_multiplier=multiplier, rebase_bn=False, solve_again=False)
    callbacks = [] if options is None else [RGCHeadInit(**options)]
    trainer_for(model, max_epochs=epochs, limit_val_batches=0, callbacks=callbacks).fit(model, images)
    return score(model, images, "test")


if __name__ == "__main__":
    images = images_of(data_folder(__doc__), "flowers102", 160)
    for start in STARTS:
        record("paper", f"table 3, {start}", **{f"epoch_{n}": accuracy_after(images, start, n) for n in (0, 10)})
