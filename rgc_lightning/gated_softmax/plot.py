"""Pictures of learned filters."""

import math
from typing import TYPE_CHECKING

from rgc_lightning.layers.gated_softmax import GatedSoftmax

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_filters(
    layer: GatedSoftmax, image_shape: tuple[int, int] | None = None, columns: int = 14, max_rows: int = 10
) -> "Figure":
    """Draw the filters of largest norm, each on its own grey scale with zero in the middle.

    A full layer gets a row for each class. A factored layer's shared filters fill the rows in turn.

    Args:
        layer: A layer whose inputs are flattened grey images.
        image_shape: Their height and width. Square when left out.
        columns: The most filters in a row.
        max_rows: The most rows.
    """
    from matplotlib.figure import Figure

    height, width = image_shape or (math.isqrt(layer.in_features),) * 2
    if height * width != layer.in_features:
        raise ValueError(f"{layer.in_features} features are not a {height}x{width} image. Set `image_shape`.")
    filters = layer.filters.detach().float().cpu()
    order = filters.norm(dim=-1, keepdim=True).argsort(dim=-2, descending=True)
    filters = filters.take_along_dim(order, dim=-2)
    rows = list(filters[:, :columns] if layer.factors is None else filters.split(columns))[:max_rows]

    figure = Figure(figsize=(0.6 * len(rows[0]) + 0.3, 0.6 * len(rows) * height / width), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for label, (row, axes) in enumerate(zip(rows, grid, strict=True)):
        for image, axis in zip(row, axes, strict=False):
            pixels, limit = image.view(height, width).numpy(), image.abs().max().item()
            axis.imshow(pixels, cmap="gray", vmin=-limit, vmax=limit, interpolation="nearest")
        for axis in axes[len(row) :]:
            axis.remove()
        if layer.factors is None:
            axes[0].set_ylabel(str(label), rotation=0, ha="right", va="center")
    return figure
