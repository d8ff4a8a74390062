"""Plot a posterior."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinv.core.containers.labels import align_array, get_labels
from jaxinv.inference.posterior import Posterior
from jaxinv.io.observations import (
    SensorData,
    find_gap_pixels,
    get_grid,
    get_points,
    get_sensor_data,
    select_part,
)
from jaxinv.plotting.axes import LITERAL_TEXT, get_axes, get_single_axes, label_panel
from jaxinv.plotting.points import draw_points
from jaxinv.plotting.sphere import draw_sphere
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.points import get_sphere

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(
    posterior: Posterior,
    ax: "Axes | np.ndarray | None" = None,
    *,
    part: str | None = None,
    truth: Any = None,
    labels: Sequence[str] | str | None = None,
    unit: str = "",
    at: Sequence[int] | None = None,
) -> Any:
    """Plot a posterior of one, two or three dimensions.

    In 1-D it draws the data, the mean, a band of ±2σ and shaded gaps. In 2-D it draws a panel for each of
    the data, the truth, the mean, σ and a sample that exists, with axis 0 pointing up. In 3-D it draws
    the mean above σ, in one slice normal to each axis. Data are drawn if they are interpolated at points
    or have the signal's shape. Of a complex signal, the real part is drawn. A `PointSet` of two or more
    dimensions is drawn as a scatter plot of its first two coordinates, and a sphere in Mollweide's
    projection.

    Args:
        posterior: An unbatched posterior.
        ax: The axes to draw on, as many as are returned. By default those of a new figure.
        part: The key to select if the signal is a dict.
        truth: A reference with the signal's shape, for 1-D and 2-D; none by default.
        labels: The name of each axis of the grid; none by default.
        unit: The name or unit of the signal's values; empty by default.
        at: In 3-D, the index of the pixel at which the slices intersect. By default the central pixel.

    Returns:
        One matplotlib `Axes` in 1-D, and otherwise an array of them.

    Raises:
        ValueError: If `posterior` is batched or has more than three dimensions, or another argument does
            not match its shape.
    """
    grid = get_grid(posterior, part)
    if (points := get_points(posterior, part)) is not None:
        return _plot_points(posterior, ax, points, part, truth, labels, unit)
    if grid.ndim > 3:
        raise ValueError(f"plot draws up to three dimensions, not a signal of shape {grid.shape}.")
    names = _convert_names(labels, grid.ndim)
    mean, std = (select_part(x, part).real.reshape(grid.shape) for x in (posterior.mean, posterior.std))
    if grid.ndim == 3:
        return _draw_slices(get_axes(ax, 2, 3), grid, mean, std, names, unit, at)
    truth, data = _convert_truth(posterior, truth, part, grid.shape), get_sensor_data(posterior, grid)
    if grid.ndim == 2:
        samples = select_part(posterior.samples, part).real
        images = {"truth": truth, "mean": mean, "σ": std, "sample": samples[0] if len(samples) else None}
        return _draw_images(
            ax, grid, data, {name: x for name, x in images.items() if x is not None}, names, unit
        )
    ax = get_single_axes(ax)
    _draw_gaps(ax, grid, find_gap_pixels(posterior, grid))
    return _draw_line(ax, grid.axes[0], data, (mean, std, truth), names[0], unit)


def _convert_names(labels: Sequence[str] | str | None, count: int) -> list[str]:
    names = [labels] if isinstance(labels, str) else list(labels or [""] * count)
    if len(names) != count:
        raise ValueError(f"labels needs a name for each of the {count} axes, not {names}.")
    return names


def _convert_truth(
    posterior: Posterior, truth: Any, part: str | None, shape: tuple[int, ...]
) -> np.ndarray | None:
    if truth is None:
        return None
    truth = align_array(select_part(truth, part), get_labels(truth, "truth"), posterior.labels).real
    if truth.shape != shape:
        raise ValueError(f"truth has shape {truth.shape}, but the signal has shape {shape}.")
    return truth


def _plot_points(
    posterior: Posterior, ax: Any, points: Any, part: str | None, truth: Any, labels: Any, unit: str
) -> Any:
    names, truth = (
        _convert_names(labels, points.dimension),
        _convert_truth(posterior, truth, part, points.shape),
    )
    mean, std = (select_part(x, part).real for x in (posterior.mean, posterior.std))
    data = get_sensor_data(posterior, Grid(points.shape))
    if points.dimension > 1:
        maps = {"data": data[0].values if data else None, "truth": truth, "mean": mean, "σ": std}
        maps = {name: x for name, x in maps.items() if x is not None}
        if sphere := get_sphere(points):
            samples = select_part(posterior.samples, part).real
            return draw_sphere(ax, sphere, maps | ({"sample": samples[0]} if len(samples) else {}), unit)
        return draw_points(ax, points, maps, names, unit)
    order = np.argsort(x := points.points[:, 0])
    curves = mean[order], std[order], None if truth is None else truth[order]
    data = [SensorData(values, points.points) for values, _ in data]
    return _draw_line(get_single_axes(ax), x[order], data, curves, names[0], unit)


def _draw_gaps(ax: "Axes", grid: Grid, gaps: np.ndarray) -> None:
    edges = np.flatnonzero(np.diff(gaps, prepend=False, append=False)).reshape(-1, 2)
    for i, (start, stop) in enumerate(grid.origin[0] + (edges - 0.5) * grid.spacing[0]):
        ax.axvspan(start, stop, color="0.5", alpha=0.15, linewidth=0, label=None if i else "no data")


def _draw_line(
    ax: "Axes",
    x: np.ndarray,
    data: list[SensorData],
    curves: tuple[np.ndarray, np.ndarray, np.ndarray | None],
    name: str,
    unit: str,
) -> "Axes":
    mean, std, truth = curves
    for i, (values, points) in enumerate(data):
        positions = x if points is None else points[:, 0]
        ax.plot(
            positions,
            values,
            ".x+"[i % 3],
            color="0.3",
            markersize=4,
            label=f"data {i}" if data[1:] else "data",
        )
    if truth is not None:
        ax.plot(x, truth, "--", color="C3", linewidth=1, label="truth")
    colour = ax.plot(x, mean, label="mean")[0].get_color()
    ax.fill_between(x, mean - 2 * std, mean + 2 * std, color=colour, alpha=0.25, linewidth=0, label="±2σ")
    ax.margins(x=0)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False, borderaxespad=0)
    ax.set_xlabel(name, **LITERAL_TEXT)
    ax.set_ylabel(unit, **LITERAL_TEXT)
    return ax


def _draw_images(
    ax: Any, grid: Grid, data: list[SensorData], images: dict[str, np.ndarray], names: list[str], unit: str
) -> np.ndarray:
    axes = get_axes(ax, 1, len(data) + len(images))
    low, high = _compute_colour_limits(*(x for name, x in images.items() if name != "σ"))
    for ax, (values, points) in zip(axes, data, strict=False):
        # The data share the signal's colour scale unless their range suggests another unit.
        data_low, data_high = _compute_colour_limits(values)
        shares_scale = (
            low - (high - low) < data_low
            and data_high < high + (high - low)
            and data_high - data_low > (high - low) / 4
        )
        colour_options = {"vmin": low, "vmax": high} if shares_scale else {}
        if points is None:
            mappable = _draw_image(ax, grid, (0, 1), values, **colour_options)
        else:
            _draw_image(ax, grid, (0, 1), np.full(grid.shape, np.nan))
            mappable = ax.scatter(
                *points.T[::-1], c=values, s=np.clip(3000 / len(values), 1, 25), **colour_options
            )
        label_panel(ax, mappable, "data", names, unit)
    for ax, (name, image) in zip(axes[len(data) :], images.items(), strict=True):
        colour_options = {"cmap": "magma", "vmin": 0} if name == "σ" else {"vmin": low, "vmax": high}
        label_panel(ax, _draw_image(ax, grid, (0, 1), image, **colour_options), name, names, unit)
    return axes


def _draw_slices(
    axes: np.ndarray,
    grid: Grid,
    mean: np.ndarray,
    std: np.ndarray,
    names: list[str],
    unit: str,
    at: Sequence[int] | None,
) -> np.ndarray:
    at = [n // 2 for n in grid.shape] if at is None else at
    if len(at) != 3 or not all(-n <= i < n for i, n in zip(at, grid.shape, strict=True)):
        raise ValueError(f"at must be the index of a pixel in a grid of shape {grid.shape}, not {at}.")
    names = [name or f"axis {a}" for a, name in enumerate(names)]
    for row, name, volume, cmap in zip(
        axes.reshape(2, 3), ("mean", "σ"), (mean, std), (None, "magma"), strict=True
    ):
        slices = [volume.take(i, a) for a, i in enumerate(at)]
        low, high = _compute_colour_limits(*slices)
        for a, (ax, displayed_axes) in enumerate(zip(row, ((1, 2), (0, 2), (0, 1)), strict=True)):
            mappable = _draw_image(
                ax, grid, displayed_axes, slices[a], vmin=0 if name == "σ" else low, vmax=high, cmap=cmap
            )
            title = f"{name} at {names[a]} = {grid.axes[a][at[a]]:g}"
            label_panel(ax, mappable, title, [names[b] for b in displayed_axes], unit)
    return axes.reshape(2, 3)


def _compute_colour_limits(*images: np.ndarray) -> tuple[float, float]:
    values = np.ma.masked_invalid(np.concatenate([image.ravel() for image in images]))
    return (values.min(), values.max()) if values.count() else (0, 1)


def _draw_image(
    ax: "Axes", grid: Grid, displayed_axes: tuple[int, int], values: np.ndarray, **colour_options: Any
) -> Any:
    vertical, horizontal = (
        grid.origin[a] + np.array([-0.5, grid.shape[a] - 0.5]) * grid.spacing[a] for a in displayed_axes
    )
    aspect = "equal" if 1 / 3 < np.ptp(vertical) / np.ptp(horizontal) < 3 else "auto"
    ax.set_facecolor("0.9")
    return ax.imshow(
        values,
        origin="lower",
        extent=(horizontal[0], horizontal[1], vertical[0], vertical[1]),
        aspect=aspect,
        **colour_options,
    )
