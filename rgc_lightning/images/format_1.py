"""What checkpoints and studies of format 1 need, to keep their pixels, mirroring, digests and split."""

import zlib
from typing import Any

DECODING = {"legacy": True}
DATA_SETTINGS = {"legacy": True, "flip": True}  # a data module's arguments, where format 1 stored none
DATA_STATE: dict[str, Any] = {"decoding": DECODING, "task": "multiclass"}  # what a data module's state lacked
_BYTES_READ = 2**16


def digest(content: bytes) -> int:
    """Return the number by which format 1 knew a file: its size, and a checksum of its start."""
    return len(content) % 2**31 << 32 | zlib.crc32(content[:_BYTES_READ])
