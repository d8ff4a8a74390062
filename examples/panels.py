"""Command-line options and figures that the examples share."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import skimage.transform


def parse_options(description, output_path, size, *positional, count=None):
    parser = argparse.ArgumentParser(description=description)
    for name in positional:
        parser.add_argument(name)
    parser.add_argument("--out", default=output_path, help="path of the output image")
    if size:
        parser.add_argument("--size", type=int, default=size, help="pixels along each side")
    if count:
        parser.add_argument("--count", type=int, default=count, help="batch size or step count")
    return parser.parse_args()


def resize_image(image, size):
    return skimage.transform.resize(skimage.img_as_float(image), (size, size), anti_aliasing=True)


def save_figure(path, images, limits=(0, 1), cmap="gray", aspect=1):
    """Save `images` in one row. Those with σ or "sinogram" in the title get a separate colour scale."""
    figure, axes = plt.subplots(
        1, len(images), figsize=(3.1 * len(images) / aspect**0.5, 3.2 * aspect**0.5), layout="constrained"
    )
    for ax, (title, image) in zip(axes, images.items(), strict=True):
        if "σ" in title or "sinogram" in title:
            figure.colorbar(ax.imshow(image, cmap="viridis", aspect="auto"), shrink=0.8)
        else:
            ax.imshow(
                image, plt.get_cmap(cmap).with_extremes(bad="lightsteelblue"), vmin=limits[0], vmax=limits[1]
            )
        ax.set(title=title, xticks=[], yticks=[], box_aspect=aspect)
    figure.savefig(path, dpi=80)
    print(f"wrote {path}")


def save_maps(path, points, maps, width=4):
    """Save one scatter plot of `points` for each of `maps`, coloured by its values."""
    figure, axes = plt.subplots(1, len(maps), figsize=(width * len(maps), 3.2), layout="constrained")
    for ax, (title, values) in zip(axes, maps.items(), strict=True):
        figure.colorbar(
            ax.scatter(*points.T, c=np.asarray(values), s=14, cmap="magma" if "σ" in title else "viridis")
        )
        ax.set(title=title)
    figure.savefig(path, dpi=80)
    print(f"wrote {path}")


def save_series(path, data, prediction, label):
    """Save the `data`, as `(x, y)`, and the `prediction`, as `(x, mean, std)`, with a band of ±2σ."""
    (figure, ax), (x, mean, std) = plt.subplots(figsize=(9, 3.4), layout="constrained"), prediction
    ax.fill_between(x, mean - 2 * std, mean + 2 * std, alpha=0.3, linewidth=0)
    ax.plot(x, mean, linewidth=0.6)
    ax.plot(*data, "k.", markersize=1.5)
    ax.set(ylabel=label)
    figure.savefig(path, dpi=80)
    print(f"wrote {path}")
