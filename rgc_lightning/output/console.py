"""Messages for the user."""

import sys

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm


@rank_zero_only
def say(message: str) -> None:
    """Print `message` once over all ranks, above any progress bar."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # on Windows, a redirected stdout is cp1252
    tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))
