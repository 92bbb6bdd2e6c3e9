"""Keep the split that the data states, or hold out a validation split that shares no photo with training."""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Sequence, Set
from itertools import chain

from rgc_lightning.images.copies import connected, sharing
from rgc_lightning.images.listing import Sample, tidy
from rgc_lightning.images.names import split_named_in

_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]+\.\w+$")  # augmented copies of one photo differ only in the hash


def with_splits_of_paths(samples: list[Sample]) -> list[Sample]:
    """Give `samples` that have no split those of their folders, if these name train and another split."""
    if any(sample.split for sample in samples):
        return samples
    places = [(sample.path.rpartition("/")[0], sample.label) for sample in samples]
    splits = {
        (folder, label): next(filter(None, (split_named_in(n) for n in folder.split("/")[::-1] if n != label)), None)
        for folder, label in set(places)
    }
    found = set(splits.values())
    if "train" not in found or not found & {"val", "test"}:
        return samples
    # Folders such as `train_station` and `test_tube` beside `beach` are classes: no label lies in two of them.
    if None in found and len({(split, label) for (_, label), split in splits.items()}) == len({p[1] for p in splits}):
        return samples
    return [sample._replace(split=splits[place]) for sample, place in zip(samples, places, strict=True)]


def roboflow_source(path: str) -> str | None:
    """Return the name of the photo that Roboflow made `path` from."""
    return match[1] if ".rf." in path and (match := _ROBOFLOW_COPY.search(path)) else None


def link(count: int, *keys: Sequence[Hashable | None]) -> list[int]:
    """Return an id for each of `count` items. Those that have an equal entry in any of `keys` share it."""
    return connected(count, chain.from_iterable(map(sharing, keys))).tolist()


def with_groups(samples: list[Sample], ids: Sequence[Hashable]) -> list[Sample]:
    """Put samples with the same id in one group: a stated one if they have any, or one named after the first."""
    counts, names = Counter(ids), dict[Hashable, str]()
    linked = [row for row, each in enumerate(ids) if counts[each] > 1]
    for row in sorted(linked, key=lambda row: samples[row].group is None):
        names.setdefault(ids[row], samples[row].group or samples[row].path)
    grouped = list(samples)
    for row in linked:
        grouped[row] = samples[row]._replace(group=names[ids[row]])
    return grouped


def choose_validation(
    samples: list[Sample],
    strata: Sequence[str],
    fraction: float,
    seed: int,
    limits_groups: bool,
    barred: Set[int] = frozenset(),
) -> set[str]:
    """Return the paths of about `fraction` of each stratum. Groups stay whole, and each stratum keeps a training image.

    The order comes from a hash of each name, so it is the same on every machine and added files move few others. With
    `limits_groups`, a group that is over twice what its stratum should give comes last. No group with one of the
    `barred` rows is chosen.
    """
    # Most samples are alone, and lists for each of them would keep the garbage collector busy.
    names = [f"group {sample.group}" if sample.group else tidy(sample.path) for sample in samples]
    firsts = dict(zip(names[::-1], range(len(names) - 1, -1, -1), strict=True))
    groups: dict[int, list[int]] = {}
    for row, name in enumerate(names):
        if (first := firsts[name]) != row:
            groups.setdefault(first, [first]).append(row)
    left = Counter(strata)
    wanted = {label: max(1, round(fraction * count)) if fraction else 0 for label, count in left.items()}

    ranks = {row: hashlib.sha256(f"{seed} {name}".encode(errors="replace")).digest() for name, row in firsts.items()}
    large = {row for row, members in groups.items() if limits_groups and len(members) > 2 * wanted[strata[row]]}
    order = sorted(ranks.keys() - large, key=ranks.__getitem__) + sorted(large, key=ranks.__getitem__)
    chosen: set[str] = set()
    for row in order:
        if row not in groups and wanted[strata[row]] <= 0:
            continue
        members = groups.get(row, [row])
        if not barred.isdisjoint(members):
            continue
        counts = Counter(strata[index] for index in members)
        if wanted[counts.most_common(1)[0][0]] > 0 and all(left[label] > count for label, count in counts.items()):
            chosen.update(samples[index].path for index in members)
            for label, count in counts.items():
                left[label] -= count
                wanted[label] -= count
    return chosen


def with_validation(samples: list[Sample], held_out: set[str]) -> list[Sample]:
    """Put the `held_out` paths in val, and other samples with no split in train."""
    return [
        Sample(path, label, "val" if path in held_out else "train", group)
        if split in (None, "train")
        else Sample(path, label, split, group)
        for path, label, split, group in samples
    ]
