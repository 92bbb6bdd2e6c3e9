"""Train and score an ImageClassifier as `rgc-lightning` would, without a run folder."""

from benchmarks.measuring import quiet_trainer
from rgc_lightning.devices import default_device


def trainer_for(model, **settings):
    return quiet_trainer(precision=model.best_precision(default_device()), **settings)


def score(model, images, split):
    """Return the accuracy on "val" or "test", in per cent."""
    trainer = trainer_for(model)
    metrics = (trainer.validate if split == "val" else trainer.test)(model, images, verbose=False)
    return round(100 * metrics[0][f"{split}/acc"], 2)
