"""Tell the folders that the commands write from the user's data around them."""

from collections.abc import Collection

STUDY_FILE = "study.json"


def is_generated(names: Collection[str]) -> bool:
    """Return whether a folder that holds `names` is a study or a run, whose plots and tables are not data."""
    return STUDY_FILE in names or ("config.yaml" in names and "metrics.json" in names and "logs" in names)
