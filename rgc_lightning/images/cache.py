"""Decoded images on disk, which every rank and every later run maps into memory."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from rgc_lightning.images.decode import Decoder
from rgc_lightning.output.atomic import replacing

_DECODER_VERSION = 2  # part of every key: raise it when the same file would be stored otherwise
_ABANDONED_AFTER = 24 * 3600


class Scan(NamedTuple):
    """The outcome of decoding some files once. `geometries` and `pixels` cover the readable ones, in order."""

    errors: dict[int, str]
    geometries: list[Any]
    pixels: np.ndarray | None  # uint8 [N, side, side, 3], or None for a set that is too large to keep
    file: Path


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rgc_lightning"


def scan(paths: list[Path], decoder: Decoder, folder: Path, limit: int, in_use: Sequence[Path] = ()) -> Scan:
    """Decode `paths`, unless `folder` holds them already. It keeps `limit` bytes at most, `in_use` first."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    size = len(paths) * decoder.side**2 * 3
    key = _key(paths, decoder)
    room = limit - sum(path.stat().st_size for path in in_use if path.exists())
    keep = size <= min(room, shutil.disk_usage(folder).free / 2)
    with suppress(FileNotFoundError):
        found = _load(folder, key, decoder)
        # A failure may have had a passing cause, such as a missing extra or a network drive.
        still_fail = all(retried.error for retried in decoder.decode_all([paths[index] for index in found.errors]))
        if still_fail and (found.pixels is not None or not keep):
            return found

    if keep:
        _make_room(folder, room - size, in_use)
    errors, geometries = {}, []
    with replacing(folder / f"{key}.pixels") as partial, partial.open("wb") as file:
        progress = tqdm(decoder.decode_all(paths), "Decoding", len(paths), leave=False, unit="image", disable=None)
        for index, (pixels, geometry, error) in enumerate(progress):
            if pixels is None:
                errors[index] = error
                continue
            geometries.append(geometry)
            if keep:
                file.write(pixels.tobytes())
    with replacing(folder / f"{key}.scan") as partial:
        partial.write_text(json.dumps({"errors": list(errors.items()), "geometries": geometries}))
    return _load(folder, key, decoder)


def _key(paths: list[Path], decoder: Decoder) -> str:
    digest = hashlib.sha256(repr((_DECODER_VERSION, decoder)).encode())
    for path in paths:
        # The change time moves even when a tool rewrites a file and puts its size and modification time back.
        try:
            status = path.stat()
            identity = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        except OSError:
            identity = None
        digest.update(repr((str(path.absolute()), identity)).encode())
    return f"images-{digest.hexdigest()[:32]}"


def _load(folder: Path, key: str, decoder: Decoder) -> Scan:
    found = json.loads((folder / f"{key}.scan").read_text())
    path = folder / f"{key}.pixels"
    os.utime(path)
    shape = (len(found["geometries"]), decoder.side, decoder.side, 3)
    pixels = np.memmap(path, np.uint8, "r", shape=shape) if path.stat().st_size else None
    return Scan(dict(found["errors"]), found["geometries"], pixels, path)


def _make_room(folder: Path, allowance: int, in_use: Sequence[Path]) -> None:
    """Drop the least recently used sets until those not `in_use` take `allowance` bytes at most."""
    # Another process may be tidying too. Sets that are mapped stay readable after they are unlinked.
    with suppress(OSError):
        for partial in folder.glob(".images-*.partial"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()
        used = 0
        for path in sorted({*folder.glob("images-*.pixels")} - {*in_use}, key=lambda path: -path.stat().st_mtime):
            used += path.stat().st_size
            if used > allowance:
                path.with_suffix(".scan").unlink(missing_ok=True)
                path.unlink()
