"""Plot maps on the sphere."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxinv.plotting.axes import LITERAL_TEXT, get_axes
from jaxinv.responses.sphere_interpolation import find_sphere_taps
from jaxinv.spaces.sphere import Sphere

ROW_COUNT = 240  # of the image, along the latitudes


def draw_sphere(ax: Any, sphere: Sphere, maps: dict[str, np.ndarray], unit: str) -> np.ndarray:
    """Draw each of `maps` in Mollweide's projection, with longitude 0 at the centre and east to the right."""
    axes = get_axes(ax, 1, len(maps), projection="mollweide")
    latitudes, longitudes = np.mgrid[-89.9 : 89.9 : ROW_COUNT * 1j, -179.9 : 179.9 : ROW_COUNT * 2j]
    pixels, weights = map(
        np.asarray, find_sphere_taps(sphere, jnp.asarray(np.c_[latitudes.ravel(), longitudes.ravel()]))
    )
    nearest = np.take_along_axis(pixels, weights.argmax(1)[:, None], 1).reshape(latitudes.shape)
    for ax, (title, values) in zip(axes, maps.items(), strict=True):
        options = (
            {"cmap": "magma", "vmin": 0}
            if title == "σ"
            else {"vmin": maps["mean"].min(), "vmax": maps["mean"].max()}
        )
        mesh = ax.pcolormesh(
            np.deg2rad(longitudes), np.deg2rad(latitudes), values.ravel()[nearest], rasterized=True, **options
        )
        ax.set(xticks=[], yticks=[], facecolor="0.9")
        ax.set_title(title, **LITERAL_TEXT)
        ax.figure.colorbar(mesh, ax=ax, location="bottom", shrink=0.7).set_label(unit, **LITERAL_TEXT)
    return axes
