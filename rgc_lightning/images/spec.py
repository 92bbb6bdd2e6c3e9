"""What a model tells a data module."""

from typing import NamedTuple

from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.listing import Task
from rgc_lightning.images.preprocessing import Preprocessing
from rgc_lightning.images.provenance import Provenance


class InputSpec(NamedTuple):
    """What a model needs of its data. The data module decides whatever is None."""

    class_names: list[str] | None = None  # in the order of the logits
    preprocessing: Preprocessing | None = None  # a classifier's
    longer_side: int | None = None  # a detector's, in pixels
    provenance: Provenance | None = None  # the data that the model's checkpoint was trained on
    decoding: Decoding | None = None  # that the model was trained with
    task: Task | None = None
