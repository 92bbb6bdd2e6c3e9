"""What a head initialisation did."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class HeadReport:
    """The outcome of `init_head` or `RGCHeadInit`. With several heads, the figures are the first one's.

    Attributes:
        status: "solved"; "kept" for a head that was trained already; "skipped" on a resume or a second `fit`.
        heads: Dotted names of the head layers.
        rows: Training rows that were counted, over all ranks.
        images: For a detector, the images that the rows came from.
        classes: Classes that the head tells apart, a softmax detector's background among them.
        absent_classes: Classes with no row in the pass.
        ridge: The epsilon added to the covariance's diagonal.
        scale: The factor on the Gaussian logits.
        held_out_accuracy: Leave-one-out accuracy on the training rows, 0 to 1; None if no class has two rows. For a
            detector, how often the best object class is the right one, on the object rows of held-out images.
        seconds: Wall-clock time, the feature pass included.
        notes: Anything else that the user should know.
    """

    status: Literal["solved", "kept", "skipped"]
    heads: tuple[str, ...] = ()
    rows: int = 0
    images: int | None = None
    classes: int = 0
    absent_classes: tuple[int, ...] = ()
    ridge: float | None = None
    scale: float | None = None
    held_out_accuracy: float | None = None
    seconds: float = 0.0
    notes: tuple[str, ...] = ()

    def metrics(self) -> dict[str, float]:
        """Return the figures under the keys that loggers receive."""
        names = ("rows", "images", "classes", "ridge", "scale", "held_out_accuracy", "seconds")
        figures = {name: getattr(self, name) for name in names} | {"absent_classes": len(self.absent_classes)}
        return {f"rgc/{name}": float(value) for name, value in figures.items() if value is not None}

    def __str__(self) -> str:
        line = f"RGC {self.status} {', '.join(f'`{name}`' for name in self.heads if name) or 'the head'}"
        if self.status == "solved":
            accuracy = "unknown" if self.held_out_accuracy is None else f"{self.held_out_accuracy:.1%}"
            source = "" if self.images is None else f" of {self.images:,} images"
            line += (
                f": {self.rows:,} rows{source}, {self.classes:,} classes, ridge {self.ridge:.3g}, "
                f"scale {self.scale:.3g}, held-out accuracy {accuracy}, {self.seconds:.1f} s"
            )
        notes = list(self.notes)
        if self.absent_classes:
            shown = ", ".join(map(str, self.absent_classes[:10])) + (", ..." if self.absent_classes[10:] else "")
            notes.append(f"Classes absent from the pass, which training can still learn: {shown}.")
        return " ".join([f"{line}.", *notes])
