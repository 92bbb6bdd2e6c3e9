"""Decoded images on disk, which every rank and every later run maps into memory."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Collection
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


def scan(paths: list[Path], decoder: Decoder, folder: Path, limit: int, in_use: Collection[Path] = ()) -> Scan:
    """Decode `paths`, unless `folder` holds them already. It keeps `limit` bytes at most, `in_use` first."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    size = len(paths) * decoder.side**2 * 3
    key = _key(paths, decoder)
    room = limit - sum(path.stat().st_size for path in in_use if path.exists())
    keep = size <= min(room, shutil.disk_usage(folder).free / 2)
    for earlier in sorted(folder.glob(f"{key}*.pixels")):
        with suppress(FileNotFoundError):
            found = _load(earlier, decoder)
            # A failure may have had a passing cause, such as a missing extra or a network drive.
            retries = decoder.decode_all([paths[index] for index in found.errors])
            if all(retried.error for retried in retries) and (found.pixels is not None or not keep):
                return found
            del found  # unmapped, so that Windows lets the file go
            _remove(earlier)

    if keep:
        _make_room(folder, room - size, in_use)
    # Always a new name: Windows cannot replace a file that this or another run has mapped.
    target = folder / f"{key}-{uuid.uuid4().hex[:8]}.pixels"
    errors, geometries = {}, []
    with replacing(target) as partial, partial.open("wb") as file:
        progress = tqdm(decoder.decode_all(paths), "Decoding", len(paths), leave=False, unit="image", disable=None)
        for index, (pixels, geometry, error) in enumerate(progress):
            if pixels is None:
                errors[index] = error
                continue
            geometries.append(geometry)
            if keep:
                file.write(pixels.tobytes())
    with replacing(target.with_suffix(".scan")) as partial:
        partial.write_text(json.dumps({"errors": list(errors.items()), "geometries": geometries}))
    return _load(target, decoder)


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


def _load(path: Path, decoder: Decoder) -> Scan:
    found = json.loads(path.with_suffix(".scan").read_text())
    os.utime(path)
    shape = (len(found["geometries"]), decoder.side, decoder.side, 3)
    pixels = np.memmap(path, np.uint8, "r", shape=shape) if path.stat().st_size else None
    return Scan(dict(found["errors"]), found["geometries"], pixels, path)


def _make_room(folder: Path, allowance: int, in_use: Collection[Path]) -> None:
    """Drop the least recently used sets until those not `in_use` take `allowance` bytes at most."""
    # Another process may be tidying too.
    with suppress(OSError):
        for partial in folder.glob(".images-*.partial"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()
        used = 0
        for path in sorted({*folder.glob("images-*.pixels")} - {*in_use}, key=lambda path: -path.stat().st_mtime):
            used += path.stat().st_size
            if used > allowance:
                _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is mapped; elsewhere it stays readable once it is unlinked
        path.unlink()
        path.with_suffix(".scan").unlink()
