"""The report's charts, as images to embed."""

import base64
import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from feddg.reporting.series import Series, accuracy

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "feddg",
    "text.parse_math": False,
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MARKERS = "osD^v<>PX*"


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def mean_curve(records: Sequence[dict], field: str) -> dict[int, float]:
    """Round -> mean over the runs that have `field` in it."""
    values = defaultdict(list)
    for point in (point for record in records for point in record["curve"] if field in point):
        values[point["round"]].append(point[field])
    return {number: fmean(each) for number, each in sorted(values.items())}


def curves(series: Series) -> str:
    """Source validation per round, a line per held-out domain; dashed, the held-out accuracy if it was observed."""
    with _chart(6.4, 2.6) as (axes, svg):
        domains = [domain for domain in series.domains if series.by_seed(domain)]
        lines = []
        for index, domain in enumerate(domains):
            records = [record for record in series.records if record["held_out"] == domain]
            for field, style in (("source_val", ".-"), ("held_out", "--")):
                curve = mean_curve(records, field)
                lines += axes.plot(list(curve), list(curve.values()), style, color=f"C{index}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="round", ylabel="source validation (%)")
        axes.figure.legend(lines[::2], [f"without {domain}" for domain in domains], loc="outside right upper")
    return data_uri(svg.getvalue(), "svg+xml")


def accuracy_against_bytes(series: Sequence[Series]) -> str:
    """Means over the held-out domains that every series has, so that the points are comparable."""
    with _chart(7.6, max(3.2, 0.5 + 0.09 * len(series))) as (axes, svg):
        shared, points = shared_domains(series), []
        for index, each in enumerate(series):
            records = [record for record in each.records if record["held_out"] in shared] or each.records
            megabytes = fmean(sum(record["bytes"].values()) / 1e6 for record in records)
            style = _MARKERS[index // 10 % len(_MARKERS)]
            points += axes.plot(megabytes, fmean(map(accuracy, records)), style, color=f"C{index}")
        axes.set(xscale="log", xlabel="MB sent in a run, both ways", ylabel="held-out accuracy (%)")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_formatter("")
        low, high = axes.get_xlim()
        axes.set_xlim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
        names = [each.label for each in series]
        axes.figure.legend(points, names, loc="outside right upper", ncols=1 + (len(series) > 16), fontsize=8)
    return data_uri(svg.getvalue(), "svg+xml")


def shared_domains(series: Sequence[Series]) -> list[str]:
    return [domain for domain in series[0].domains if all(each.by_seed(domain) for each in series)]


def heat_map(shares: np.ndarray) -> str:
    """A pixel per cell, for a confusion matrix with too many classes to print."""
    content = io.BytesIO()
    Image.fromarray(matplotlib.colormaps["Blues"](shares, bytes=True)).save(content, "png")
    return data_uri(content.getvalue(), "png")


@contextmanager
def _chart(width: float, height: float) -> Iterator[tuple[Axes, io.BytesIO]]:
    # Text stays text in the SVG, so the browser's fonts draw the scripts that matplotlib's font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, svg = Figure((width, height), layout="constrained"), io.BytesIO()
        yield figure.subplots(), svg
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
