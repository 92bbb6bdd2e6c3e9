"""Table 1: five classifiers on the same features, and fine-tuning from each.

python -m benchmarks.paper.table1 --data DATA
"""

import lightning as L

from benchmarks.features import accuracy_of
from benchmarks.measuring import data_folder, record
from benchmarks.paper.heads import BACKBONE, DATASET, SIZE, features, fit_heads
from benchmarks.splits import images_of
from benchmarks.training import score, trainer_for
from rgc_lightning.finetune import ImageClassifier

STEPS, BATCH, RATES = 64, 32, (3e-4, 1e-3)


def fine_tune(images, head, lr):
    """BatchNorm is frozen, because the heads were fitted under its running statistics."""
    L.seed_everything(0, verbose=False)
    multiplier = 10 if head is None else 1
    model = ImageClassifier(BACKBONE, images.num_classes, lr=lr, head_lr_multiplier=multiplier, freeze_bn=True)
    if head is not None:
        model.network.get_classifier().load_state_dict(head._asdict())
    trainer_for(model, max_steps=STEPS, limit_val_batches=0).fit(model, images)
    return model


if __name__ == "__main__":
    data = data_folder(__doc__)
    splits, images = features(data), images_of(data, DATASET, SIZE, batch_size=BATCH)
    seconds, heads = fit_heads(*splits["train"])
    for name, head in {**heads, "random": None}.items():
        best = max((fine_tune(images, head, lr) for lr in RATES), key=lambda model: score(model, images, "val"))
        start = {"seconds": seconds[name], "accuracy": 100 * accuracy_of(head, *splits["test"])} if head else {}
        record("paper", f"table 1, {name}", **start, lr=best.hparams.lr, fine_tuned=score(best, images, "test"))
