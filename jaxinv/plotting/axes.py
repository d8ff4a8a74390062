"""Create or validate matplotlib axes. Matplotlib is imported only to create a figure."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties that render `$`, `_` and `%` in user-supplied labels literally."""


def get_axes(
    ax: "Axes | np.ndarray | None", row_count: int = 1, column_count: int = 1, **options: Any
) -> np.ndarray:
    """Return `ax`, or the axes of a new figure with these `options` if it is None, as a flat array."""
    if ax is None:
        import matplotlib.pyplot as plt

        figure_size = (7, 3.6) if row_count * column_count == 1 else (3.8 * column_count, 3.2 * row_count)
        ax = plt.subplots(
            row_count, column_count, figsize=figure_size, layout="constrained", subplot_kw=options
        )[1]
    if np.size(axes := np.asarray(ax)) != row_count * column_count:
        raise ValueError(
            f"This plot needs {row_count * column_count} axes, not {axes.size}. Pass that many as `ax`."
        )
    return axes.ravel()


def get_single_axes(ax: "Axes | np.ndarray | None") -> "Axes":
    """Return the one `Axes` in `ax`, or that of a new figure if `ax` is None."""
    return get_axes(ax)[0]


def label_panel(ax: "Axes", mappable: "ScalarMappable", title: str, names: list[str], unit: str) -> None:
    """Add the title, the vertical and horizontal `names`, and a colour bar."""
    ax.set_title(title, **LITERAL_TEXT)
    ax.set_ylabel(names[0], **LITERAL_TEXT)
    ax.set_xlabel(names[1], **LITERAL_TEXT)
    ax.locator_params(nbins=4)
    ax.figure.colorbar(mappable, cax=ax.inset_axes((1.03, 0, 0.05, 1))).set_label(unit, **LITERAL_TEXT)
