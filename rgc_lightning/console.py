"""What rank 0 prints: messages, and progress as a bar in a terminal or as a plain line now and then in a log."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import tqdm.auto
from lightning_utilities.core.rank_zero import rank_zero_only

LOG_INTERVAL = 10.0  # seconds


class _Lines(tqdm.tqdm):
    """Writes whole lines, with no carriage return or escape code."""

    _shown_at = 0.0

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and (elapsed := self.format_dict["elapsed"]) - self._shown_at >= LOG_INTERVAL:
            self._shown_at = elapsed
            print(self, file=self.fp, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        pass


def progress(
    items: Iterable[Any] | None, label: str, total: float | None = None, unit: str | None = None, **options: Any
) -> Any:
    """Return a tqdm over `items`, or one to `update`, which only rank 0 shows and which leaves no bar behind.

    Without a `unit` it shows only the share that is done. `options` are tqdm's.
    """
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    total = None if total == math.inf else total
    if total is None and not hasattr(items, "__len__"):
        layout = "{desc}: {n_fmt} {unit}{postfix}"
    else:
        count = " {n_fmt}/{total_fmt} {unit}," if unit else ""
        layout = "{desc}: {percentage:3.0f}%" + ("|{bar}|" if is_live else ",") + count + " {remaining} left{postfix}"
    options |= {"unit": unit or "", "bar_format": layout, "leave": False, "miniters": 0, "smoothing": 0.05}
    options["disable"] = options.get("disable") or not _is_rank_zero()
    if is_live:
        return tqdm.auto.tqdm(items, label, total, dynamic_ncols=True, **options)
    return _Lines(items, label, total, mininterval=LOG_INTERVAL / 100, **options)


def say(message: str) -> None:
    """Print `message` once over all ranks, above any progress bar."""
    if _is_rank_zero():
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # on Windows, a redirected stdout is cp1252
        tqdm.auto.tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))


def _is_rank_zero() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0
