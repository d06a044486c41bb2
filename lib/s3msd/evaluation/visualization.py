"""Render posts, tables and figures. User text is always HTML-escaped."""

import html
from collections.abc import Iterable, Mapping

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from IPython.display import HTML
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from s3msd.utils.images import Box, encode_data_url, load_image

THUMBNAIL_SIZE = 150
ANSWER_NAMES = {0: "no", 1: "yes", None: ""}


class ImageCell(str):
    """An image path that `render_table` displays as a thumbnail."""


def render_table(rows: Iterable[Mapping[str, object]]) -> HTML | None:
    """Render one row per mapping, wrapping long text. Return None if `rows` is empty."""
    rows = list(rows)
    if not rows:
        return None
    head = "".join(f'<th style="text-align:left">{_render_cell(name)}</th>' for name in rows[0])
    style = "text-align:left;max-width:26em;overflow-wrap:anywhere;white-space:pre-wrap"
    body = "".join(
        "<tr>"
        + "".join(f'<td style="{style}">{_render_cell(value)}</td>' for value in row.values())
        + "</tr>"
        for row in rows
    )
    # The classes stop MathJax from typesetting text between dollar signs.
    return HTML(f'<table class="tex2jax_ignore mathjax_ignore"><tr>{head}</tr>{body}</table>')


def _render_cell(value: object) -> str:
    if isinstance(value, ImageCell):
        return f'<img alt="image" src="{encode_data_url(load_image(value), THUMBNAIL_SIZE)}">'
    return f"{value:.2f}" if isinstance(value, float) else html.escape(str(value))


sns.set_theme(style="whitegrid", palette="colorblind", context="paper", font_scale=1.1)
plt.rcParams["pdf.fonttype"] = 42  # TrueType: AAAI rejects the default Type 3 fonts.


def close_figure(figure: Figure) -> Figure:
    plt.close(figure)  # Otherwise a notebook displays it twice.
    return figure


COLORMAP = plt.get_cmap("viridis")


def overlay_attention(image: Image.Image, maps: NDArray[np.float32], bounds: Box) -> Image.Image:
    """Overlay the mean of `maps`, scaled by its maximum, on the grayscale image."""
    grayscale = image.convert("L").convert("RGB")
    weights = maps.mean(axis=0)
    grayscale.thumbnail((512, 512))
    heatmap = Image.fromarray(COLORMAP(weights / weights.max(), bytes=True)[..., :3])
    origin, end = np.reshape(bounds, (2, 2))
    corners = (np.array([[0], [1]]) - origin) / (end - origin) * heatmap.size
    heatmap = heatmap.resize(grayscale.size, Image.Resampling.NEAREST, tuple(corners.flat))
    return Image.blend(grayscale, heatmap, 0.6)


def plot_attention_by_layer(
    image: Image.Image, bounds: Box, maps: dict[str, NDArray[np.float32]]
) -> Figure:
    """Plot Figure 7, with one row per model: evenly spaced layers, then the mean of all."""
    layer_count = len(next(iter(maps.values())))
    layers = np.unique(np.linspace(0, layer_count - 1, 5).round().astype(int))
    size = (1.6 * (len(layers) + 1), 1.65 * len(maps) + 0.8)
    figure, grid = plt.subplots(
        len(maps), len(layers) + 1, figsize=size, squeeze=False, layout="constrained"
    )
    for row, (name, model_maps) in zip(grid, maps.items(), strict=True):
        panels = {f"layer {layer + 1}": model_maps[layer : layer + 1] for layer in layers}
        panels["all layers"] = model_maps
        for axes, (title, panel_maps) in zip(row, panels.items(), strict=True):
            axes.imshow(overlay_attention(image, panel_maps, bounds))
            axes.set(title=title, xticks=[], yticks=[])
        row[0].set_ylabel(name)
    colorbar = figure.colorbar(
        ScalarMappable(cmap=COLORMAP), ax=grid, location="bottom", shrink=0.4, alpha=0.6
    )
    colorbar.set_ticks([0, 1], labels=["0", "panel maximum"])
    colorbar.set_label("attention on an image token")
    return close_figure(figure)
