"""Your own command line, with every command of `rgc-lightning`.

python cli.py fit --data.root photos/
python cli.py test --ckpt_path best
"""

from torch import Tensor

from rgc_lightning.cli import main
from rgc_lightning.finetune import ImageClassifier, ImageDataModule


class MyClassifier(ImageClassifier):
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        # Change the loss here, or override any other hook. RGC follows whatever this step does.
        return super().training_step(batch, batch_idx)


if __name__ == "__main__":
    main(model_class=MyClassifier, datamodule_class=ImageDataModule)
