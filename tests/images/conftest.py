from collections import Counter
from pathlib import Path

import pytest

from rgc_lightning.images import decode


@pytest.fixture
def reads(monkeypatch):
    """Count how often the decoder reads each file, by name."""
    counts, real = Counter(), decode.read_content
    monkeypatch.setattr(decode, "read_content", lambda path: counts.update([Path(path).name]) or real(path))
    return counts
