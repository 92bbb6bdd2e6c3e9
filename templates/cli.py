"""Your own command line, with the run folders, resume and W&B logging of `rgc-lightning`.

python cli.py fit --data.root photos/
python cli.py test --ckpt_path best
"""

import sys

from torch import Tensor

from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.finetune.runs import FineTuneCLI


class MyClassifier(ImageClassifier):
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        # Change the loss here, or override any other hook. RGC follows whatever this step does.
        return super().training_step(batch, batch_idx)


if __name__ == "__main__":
    command, *args = sys.argv[1:] or ["fit", "--help"]
    FineTuneCLI(command, args, model_class=MyClassifier, datamodule_class=ImageDataModule).run()
