"""Find copies of a photo, whether exact, resized or recompressed, without comparing every pair of images.

Each image is a small grey thumbnail, and is described by its edges. Random hyperplanes hash these descriptions
(Charikar, 2002), so that sorting by hash puts copies side by side. Only such neighbours are compared.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from rgc_lightning.console import progress

THUMBNAIL = 16
_EDGES = 2 * THUMBNAIL * (THUMBNAIL - 1)
_SOFTNESS = 4.0  # grey levels; edges well above this count alike, so that faint detail weighs as much as a shared frame
_EDGE_TOLERANCE = 0.12  # of one minus the similarity of two descriptions
_RESIZED_TOLERANCE, _RECOMPRESSED_TOLERANCE = 32, 12  # grey levels, in any pixel
_LEAST_DETAIL = 4.0  # of a description's squared length; flatter images all look alike
_CROWD = 16  # more images that look alike are frames of a fixed camera, or parts on an assembly line
_CROWD_TOLERANCE = 1 / 8
_MOST_COPIES = 256  # a longer chain of similar images is no single photo
_BITS, _MOST_OTHER_BITS, _SORTS, _NEIGHBOURS = 256, 56, 32, 2
_BLOCK = 4096


def thumbnail(image: Image.Image) -> bytes:
    return image.convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR, reducing_gap=4).tobytes()


def find_copies(digests: np.ndarray, thumbnails: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return an id [N] that copies share, for files with `digests` [N], `thumbnails` [N] and `sizes` [N, 2]."""
    _, firsts, ids = np.unique(digests, return_index=True, return_inverse=True)
    pictures = np.ascontiguousarray(thumbnails[firsts]).view(np.uint8).reshape(-1, THUMBNAIL, THUMBNAIL)
    pairs = _candidates(pictures)
    blocks = progress(np.split(pairs, range(_BLOCK, len(pairs), _BLOCK)), "Finding copies (3 of 3)")
    of_edges, overall = np.concatenate([_distances(pictures[each], sizes[firsts[each]]) for each in blocks], 1)

    def clusters(is_linked: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        found = connected(len(firsts), pairs[is_linked].tolist())
        return found, np.bincount(found, minlength=1)[found] > most

    # In a crowd of look-alikes, only the far closer ones count as copies.
    is_in_crowd = clusters(of_edges <= 1, _CROWD)[1][pairs[:, 0]]
    found, is_too_large = clusters(overall <= np.where(is_in_crowd, _CROWD_TOLERANCE, 1), _MOST_COPIES)
    return np.where(is_too_large, np.arange(len(firsts)), found)[ids]


def sharing(keys: Sequence[Hashable | None]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices that link all equal `keys`, other than None."""
    firsts: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if key is not None and firsts.setdefault(key, index) != index:
            yield firsts[key], index


def connected(count: int, pairs: Iterable[Sequence[int]]) -> np.ndarray:
    """Return, for each of `count` items, the first item that a chain of `pairs` links it to."""
    parents = list(range(count))

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for pair in pairs:
        first, second = sorted(map(root, pair))
        parents[second] = first
    return np.fromiter(map(root, range(count)), np.int64, count)


def _candidates(pictures: np.ndarray) -> np.ndarray:
    """Return the pairs [P, 2] whose hashes are close, and are neighbours in one of several orders."""
    count = len(pictures)
    random = np.random.RandomState(0)  # its stream never changes, so every NumPy version gives the same split
    planes = random.standard_normal((_EDGES, _BITS)).astype(np.float32)
    hashes = np.empty((count, _BITS // 8), np.uint8)
    for start in progress(range(0, count, _BLOCK), "Finding copies (1 of 3)"):
        hashes[start : start + _BLOCK] = np.packbits(_edges(pictures[start : start + _BLOCK]) @ planes > 0, axis=1)
    words, found = hashes.view(np.uint64), []
    for _ in progress(range(_SORTS), "Finding copies (2 of 3)"):
        keys = np.ascontiguousarray(hashes[:, random.permutation(_BITS // 8)[:8]]).view(">u8")[:, 0]
        order = np.argsort(keys, kind="stable")
        ordered = words[order].T.copy()
        for gap in range(1, _NEIGHBOURS + 1):
            is_close = np.bitwise_count(ordered[:, :-gap] ^ ordered[:, gap:]).sum(0, np.uint16) <= _MOST_OTHER_BITS
            first, second = order[:-gap][is_close], order[gap:][is_close]
            found.append(np.minimum(first, second) * count + np.maximum(first, second))
    return np.stack(np.divmod(np.unique(np.concatenate(found)), max(count, 1)), 1)


def _distances(pairs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return how far apart `pairs` [P, 2, ...] are in their edges and overall [2, P]. Copies are at most 1 apart."""
    first, second = pairs[:, 0], pairs[:, 1]
    tolerance = np.where((sizes[:, 0] == sizes[:, 1]).all(1), _RECOMPRESSED_TOLERANCE, _RESIZED_TOLERANCE)
    edges = _edges(first), _edges(second)
    detail = np.square(edges[0]).sum(1) + np.square(edges[1]).sum(1)
    of_edges = np.square(edges[0] - edges[1]).sum(1) / np.maximum(detail, _LEAST_DETAIL) / _EDGE_TOLERANCE
    gaps = np.abs(first.astype(np.float32) - second)
    peak = gaps.max((1, 2))
    # Resizing and compression spread their error over the picture. An object that came or went is in one place.
    is_local = peak > 3 + 6 * np.sqrt(np.square(gaps).mean((1, 2)))
    overall = np.where(is_local | (detail < _LEAST_DETAIL), np.inf, np.maximum(of_edges, peak / tolerance))
    return np.stack([of_edges, overall])


def _edges(pictures: np.ndarray) -> np.ndarray:
    """Return the differences between neighbouring pixels [N, 480], squeezed into -1 to 1."""
    levels = pictures.astype(np.float32)
    steps = np.stack([np.diff(levels, axis=1), np.diff(levels, axis=2).swapaxes(1, 2)], 1).reshape(-1, _EDGES)
    return steps / (np.abs(steps) + _SOFTNESS)
