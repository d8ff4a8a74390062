"""Plot values on a `PointSet` of two or more dimensions."""

from typing import Any

import numpy as np

from jaxinv.plotting.axes import get_axes, label_panel
from jaxinv.spaces.points import PointSet


def draw_points(
    ax: Any, points: PointSet, maps: dict[str, np.ndarray], names: list[str], unit: str
) -> np.ndarray:
    """Draw a panel for each of `maps`, against the first two coordinates, of which the first points up."""
    axes, (vertical, horizontal) = get_axes(ax, 1, len(maps)), points.points.T[:2]
    low, high = np.min(maps["mean"]), np.max(maps["mean"])
    for ax, (title, values) in zip(axes, maps.items(), strict=True):
        options = {"cmap": "magma", "vmin": 0} if title == "σ" else {"vmin": low, "vmax": high}
        size = np.clip(8000 / points.size, 1, 25)
        label_panel(
            ax, ax.scatter(horizontal, vertical, c=values.ravel(), s=size, **options), title, names, unit
        )
    return axes
