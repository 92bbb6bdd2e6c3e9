"""Watch the training steps of a real Trainer."""

from contextlib import ExitStack

from lightning.pytorch import Callback

PRECISIONS = "32-true", "bf16-mixed", "16-mixed"


class WaitsInSteps(Callback):
    """Records the waits from the start of step `first` to that of step `last`: batches, optimiser and callbacks too."""

    def __init__(self, recorded_waits, first=1, last=4):
        self._recorded_waits, self._first, self._last = recorded_waits, first, last
        self._stack, self._recording, self.waits = ExitStack(), None, None

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self._first:
            self._recording = self._stack.enter_context(self._recorded_waits())
        elif trainer.global_step == self._last:
            self._stack.close()
            self.waits = self._recording

    def on_exception(self, *args):
        self._stack.close()
