"""What RGC has to be told about a kind of detector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

ADAPTERS: dict[type | str, type["DetectorAdapter"]] = {}


class DetectorAdapter(ABC):
    """Names a detector's classification layer, and optionally its box layer, and labels its predictions.

    Defining `class MyAdapter(DetectorAdapter, detects=MyDetector)` registers it for that class and its subclasses.
    `detects` may also be a name, as "package.ClassName", which needs no import.

    Attributes:
        detector: The module that this adapter is for.
        background_class: The class of a softmax that means "no object". None if each class has its own sigmoid.
        background_weight: The loss's weight on a background prediction.
        anchors: Predictions at each position. The layer's outputs are the first anchor's classes, then the second's.
        focal_alpha: For sigmoids, the loss's weight on a positive, against 1 - alpha on a negative.
        focal_gamma: For sigmoids, the focal exponent. Zero, with an alpha of 0.5, is binary cross-entropy.
        rows_per_image: The most rows that a layer keeps of an image. They are weighted to stand for all.
        longest_row: The norm past which the weight vectors of a head that will be trained are scaled to a new layer's.
    """

    BACKGROUND: ClassVar[int] = -1
    IGNORED: ClassVar[int] = -2

    background_class: int | None = None
    background_weight: float = 1.0
    anchors: int = 1
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0
    rows_per_image: int = 512
    longest_row: float = float("inf")

    def __init_subclass__(cls, detects: type[nn.Module] | str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if detects is not None:
            ADAPTERS[detects] = cls

    def __init__(self, detector: Any) -> None:
        self.detector = detector

    @abstractmethod
    def head(self) -> nn.Module | Sequence[nn.Module]:
        """Return the Linear or Conv2d that gives the class logits, or one for each pyramid level."""

    def box_layer(self) -> nn.Module | Sequence[nn.Module]:
        """Return the Linear or Conv2d that gives the boxes, or one for each pyramid level; by default, none.

        It has four outputs for each anchor, or for each class of each anchor. It is solved only while it is untrained.
        """
        return ()

    @abstractmethod
    def labels(self, *args: Any, **kwargs: Any) -> Tensor | Sequence[Tensor] | Sequence[tuple[Tensor, Tensor]]:
        """Run the detector through its head, and return each image's labels: classes, `BACKGROUND` or `IGNORED`.

        The arguments are those that the training step calls the detector with. An image's labels are in the order of
        the head's calls, then of positions row by row, then of anchors. Leave the submodules' modes alone.

        With a `box_layer`, run that too, and return a pair for each image: its labels [N], and the outputs [N, 4] that
        the layer should give. Those are read only where the label is an object's class.
        """
