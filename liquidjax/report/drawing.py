"""A chart as an image that a page can hold in itself."""

import base64
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib.style
import matplotlib.ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, FAINT, BAD = "#1558b0", "#8a94a0", "#c0392b"

_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "liquidjax",  # With no date either, the same run gives the same bytes.
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ecf0",
    "legend.framealpha": 0.7,
    "legend.edgecolor": "none",
    "legend.fontsize": 9,
    "lines.linewidth": 1.3,
}


class Chart(NamedTuple):
    """A drawing, ready for a page."""

    title: str
    source: str  # A data URL.
    is_small: bool


def draw(title: str, plot: Callable[[Axes], None], is_small: bool = False) -> Chart:
    """Each chart is an image of its own, so that a narrow page can stack them."""
    width, height = (3.0, 2.0) if is_small else (5.2, 3.0)
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(width, height))
        axes = figure.add_axes((0.2, 0.15, 0.75, 0.81) if is_small else (0.16, 0.17, 0.8, 0.8))
        axes.yaxis.set_major_locator(matplotlib.ticker.MaxNLocator(4 if is_small else 6))
        plot(axes)
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend()
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    return Chart(title, f"data:image/svg+xml;base64,{encoded}", is_small)
