"""Find the files that a table or an annotation names."""

from collections import defaultdict
from collections.abc import Iterable

from rgc_lightning.images.listing import is_image, tidy


def with_forward_slashes(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def images_by_ending(paths: Iterable[str]) -> dict[str, list[str]]:
    """Return the images among `paths` under each of their endings, with and without the extension."""
    found = defaultdict(list)
    for path in filter(is_image, paths):
        parts = tidy(path).split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            found[ending].append(path)
            found[ending.rpartition(".")[0]].append(path)
    return dict(found)
