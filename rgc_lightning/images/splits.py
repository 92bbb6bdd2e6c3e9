"""Hold out a validation split."""

import hashlib
from collections import Counter, defaultdict

from rgc_lightning.images.listing import Sample, tidy


def choose_validation(samples: list[Sample], fraction: float, seed: int) -> set[str]:
    """Return the paths of about `fraction` of each class. Groups stay whole, and every class keeps a training image.

    The order comes from a hash of each name, so it is the same on every machine and added files move few others.
    """
    groups: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[f"group {sample.group}" if sample.group else tidy(sample.path)].append(sample)
    left = Counter(sample.label for sample in samples)
    wanted = {label: max(1, round(fraction * count)) if fraction else 0 for label, count in left.items()}

    chosen: set[str] = set()
    for name in sorted(groups, key=lambda name: hashlib.sha256(f"{seed} {name}".encode(errors="replace")).digest()):
        counts = Counter(sample.label for sample in groups[name])
        if wanted[counts.most_common(1)[0][0]] > 0 and all(left[label] > count for label, count in counts.items()):
            chosen.update(sample.path for sample in groups[name])
            for label, count in counts.items():
                left[label] -= count
                wanted[label] -= count
    return chosen


def with_validation(samples: list[Sample], held_out: set[str]) -> list[Sample]:
    """Put `held_out` paths, and the rest of their groups, in val. Other samples with no split go to train."""
    groups = {sample.group for sample in samples if sample.group and sample.path in held_out}
    return [
        sample._replace(split="val" if sample.path in held_out or sample.group in groups else "train")
        if sample.split in (None, "train")
        else sample
        for sample in samples
    ]
