"""Messages for the user."""

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm


@rank_zero_only
def say(message: str) -> None:
    """Print `message` once over all ranks, above any progress bar."""
    tqdm.write(message.encode(errors="backslashreplace").decode())  # a file name need not be valid Unicode
