"""Decoded images on disk, which every rank and every later run maps into memory.

The files that one call decodes are stored together as a part, which is never changed afterwards: Windows cannot replace
a file that is mapped. A later call takes what it can from the parts, and decodes only the rest.
"""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rgc_lightning.console import progress
from rgc_lightning.images.decode import INFO, Decoder
from rgc_lightning.output.atomic import replacing

_DECODER_VERSION = 4  # part of every key: raise it when the same file would be stored otherwise
_ABANDONED_AFTER = 24 * 3600
_RECORD = np.dtype([("identity", "i8"), ("info", INFO)])


class Pixels:
    """uint8 [N, side, side, 3], gathered from the rows of several memory maps."""

    def __init__(self, maps: list[np.ndarray], places: np.ndarray) -> None:
        self._maps, self._places = maps, places
        self.shape = (len(places), *maps[0].shape[1:])
        self.nbytes = len(places) * maps[0][0].nbytes

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.stack([self._maps[part][row] for part, row in self._places[rows].tolist()])


class Scan(NamedTuple):
    """What decoding some files gave, in their order."""

    errors: dict[int, str]
    infos: np.ndarray  # INFO [N]; an unreadable file has the digest -1
    pixels: Pixels | None  # None if they are too large to keep
    files: frozenset[Path]  # of the cache, that hold it


class _Part(NamedTuple):
    file: Path
    records: np.ndarray
    pixels: np.ndarray | None


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rgc_lightning"


def scan(
    root: Path, paths: Sequence[str], decoder: Decoder, folder: Path, limit: int, in_use: Collection[Path] = ()
) -> Scan:
    """Decode those `paths` under `root` that `folder` lacks. It keeps `limit` bytes at most, `in_use` first."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    start = f"{root}{os.sep}"  # a Path for each file would cost as much as looking it up
    full_paths = [path if os.path.isabs(path) else start + path for path in paths]  # noqa: PTH117
    identities = np.fromiter(map(_identity, progress(full_paths, "Checking the cache")), np.int64, len(paths))
    family = f"images-{key_of(_DECODER_VERSION, str(root), decoder.decoding.pixel_range, decoder.decoding.legacy):016x}"
    prefix, row_size = f"{family}-{key_of(decoder.key):016x}", 3 * decoder.side**2
    parts = _open_parts(folder, family, prefix, decoder.side)

    def room(files: Collection[Path]) -> float:
        return room_beside(folder, limit, {*in_use, *files})

    places = np.full((len(paths), 2), -1)  # each file's part, and its row there
    _look_up(identities, parts, places, needs_pixels=True)
    if (row_size + _RECORD.itemsize) * (places[:, 0] < 0).sum() > room(_files(parts, places)):
        places[:] = -1  # the parts may be mostly of files that have since changed
    needed = (row_size + _RECORD.itemsize) * int((places[:, 0] < 0).sum())
    keep = row_size > 0 and needed <= room(_files(parts, places))
    if not keep:
        _look_up(identities, parts, places, needs_pixels=False)

    errors: dict[int, str] = {}
    if len(missing := np.flatnonzero(places[:, 0] < 0)):
        if keep:
            make_room(folder, limit - needed, {*in_use, *_files(parts, places)})
        file = folder / f"{prefix}-{uuid.uuid4().hex[:8]}.pixels"
        failed = _write_part(file, [full_paths[index] for index in missing], identities[missing], decoder, keep)
        errors = {int(missing[index]): error for index, error in failed.items()}
        if len(failed) < len(missing):
            parts.append(_open_part(file, decoder.side))
            _look_up(identities, parts, places, needs_pixels=keep)
    return _gathered(parts, places, errors)


def room_beside(folder: Path, limit: int, in_use: Collection[Path]) -> float:
    """Return how many bytes can be added to `folder` if only the parts `in_use` have to stay."""
    return min(limit - sum(map(_size, in_use)), shutil.disk_usage(folder).free / 2)


def key_of(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest()) >> 1


def _identity(path: str) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return key_of(path)
    # The change time moves even when a tool rewrites a file and puts its size and modification time back.
    return key_of(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _open_parts(folder: Path, family: str, prefix: str, side: int) -> list[_Part]:
    """Open the parts of one data folder, largest first. Those of another decoder lend only their records."""
    parts = []
    for file in folder.glob(f"{family}-*.pixels"):
        with suppress(OSError, ValueError, EOFError):  # another process is removing it, or it is damaged
            parts.append(_open_part(file, side if file.name.startswith(prefix) else 0))
    return sorted(parts, key=lambda part: (-len(part.records), part.file))


def _open_part(file: Path, side: int) -> _Part:
    records = np.memmap(file.with_suffix(".info"), _RECORD, "r")
    shape = (len(records), side, side, 3)
    pixels = np.asarray(np.memmap(file, np.uint8, "r", shape=shape)) if side and file.stat().st_size else None
    return _Part(file, records, pixels)


def _look_up(identities: np.ndarray, parts: list[_Part], places: np.ndarray, needs_pixels: bool) -> None:
    """Fill in those `places` that are still empty."""
    for number, part in enumerate(parts):
        if (part.pixels is not None or not needs_pixels) and len(empty := np.flatnonzero(places[:, 0] < 0)):
            stored = np.array(part.records["identity"])
            order = stored.argsort()
            rows = order[np.searchsorted(stored[order], identities[empty]).clip(max=len(order) - 1)]
            is_found = stored[rows] == identities[empty]
            places[empty[is_found], 0], places[empty[is_found], 1] = number, rows[is_found]


def _files(parts: list[_Part], places: np.ndarray) -> frozenset[Path]:
    return frozenset(parts[number].file for number in np.unique(places[:, 0]) if number >= 0)


def _write_part(file: Path, paths: list[str], identities: np.ndarray, decoder: Decoder, keep: bool) -> dict[int, str]:
    """Store the readable `paths`, and return the errors of the rest. Those may pass, so each scan tries them again."""
    records, errors = np.zeros(len(paths), _RECORD), {}
    with replacing(file) as partial, partial.open("wb", buffering=2**20) as output:
        decoded = progress(decoder.decode_all(paths), "Decoding", len(paths), "images")
        for index, (pixels, info, error) in enumerate(decoded):
            if pixels is None:
                errors[index] = error
                continue
            records[index - len(errors)] = identities[index], info
            if keep:
                output.write(pixels.data)
        if len(errors) < len(paths):
            with replacing(file.with_suffix(".info")) as partial_records:
                records[: len(paths) - len(errors)].tofile(partial_records)
    if len(errors) == len(paths):
        _remove(file)
    return errors


def _gathered(parts: list[_Part], places: np.ndarray, errors: dict[int, str]) -> Scan:
    infos, numbers = np.zeros(len(places), INFO), np.zeros(len(places), np.int64)
    maps: list[np.ndarray | None] = []
    infos["digest"] = infos["legacy_digest"] = -1
    for number in np.unique(places[places[:, 0] >= 0, 0]):
        part, is_here = parts[number], places[:, 0] == number
        infos[is_here], numbers[is_here] = part.records["info"][places[is_here, 1]], len(maps)
        maps.append(part.pixels)
        with suppress(OSError):
            os.utime(part.file)
    kept = [each for each in maps if each is not None]
    pixels = Pixels(kept, np.stack([numbers, places[:, 1]], 1)) if kept and len(kept) == len(maps) else None
    return Scan(errors, infos, pixels, _files(parts, places))


def _size(file: Path) -> int:
    with suppress(OSError):
        return sum(each.stat().st_size for each in (file, file.with_suffix(".info")) if each.exists())
    return 0


def make_room(folder: Path, allowance: int, in_use: Collection[Path]) -> None:
    """Drop the least recently used parts, other than those `in_use`, until all take `allowance` bytes at most."""
    with suppress(OSError):  # another process may be tidying too
        for partial in (*folder.glob(".images-*.partial"), *folder.glob(".features-*.partial")):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()
        used = sum(map(_size, in_use))
        parts = {*folder.glob("images-*.pixels"), *folder.glob("features-*.features")}
        for file in sorted(parts - {*in_use}, key=lambda file: -file.stat().st_mtime):
            used += _size(file)
            if used > allowance:
                _remove(file)


def _remove(file: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is mapped; elsewhere it stays readable once it is unlinked
        for each in (file, *file.parent.glob(f"{file.stem}.*")):
            each.unlink(missing_ok=True)
