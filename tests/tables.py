"""Tables of small images with several labels, or with numbers."""

from pathlib import Path

import numpy as np

from tests.photos import photo

TAGS = ["blue", "green", "red"]


def tagged(count=60):
    """Write images whose bright channels are their labels. One more has a single image, so validation lacks it."""
    lines = ["path,labels"]
    for number in range(count):
        bright = [number >> channel & 1 for channel in range(3)]
        photo(f"{number}.png", [90 + 70 * each for each in bright], seed=number)
        names = [name for name, each in zip(TAGS[::-1], bright, strict=True) if each] + ["rare"] * (number == 7)
        lines.append(f"{number}.png,{';'.join(names)}")
    Path("labels.csv").write_text("\n".join(lines))
    return "labels.csv"


def measured(unit=1.0, offset=0.0, header="redness", count=60):
    """Write images whose red and blue levels, in some unit, are their targets."""
    lines = [f"path,{header}"]
    for number, levels in enumerate(np.random.default_rng(0).uniform(60, 190, (count, 2))):
        photo(f"{number}.png", (levels[0], 120, levels[1]), seed=number)
        lines.append(",".join([f"{number}.png", *map(str, offset + unit * levels[: header.count(",") + 1])]))
    Path("labels.csv").write_text("\n".join(lines))
    return "labels.csv"
