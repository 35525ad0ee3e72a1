"""The picture of how a program differs from the reference."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from fatsimd._errors import ArgumentError
from fatsimd.core.output_files import writing
from fatsimd.dsp.analysis.extras import need
from fatsimd.dsp.ir.reference import Samples

_COLUMNS, _LOWEST = 600, -200  # dB
_COLOURS = {"float64 reference": "#999999", "difference": "#0072b2"}

Row = tuple[str, Samples, Samples]  # a title, the reference's output and the program's


def check_picture(path: Path) -> None:
    need("matplotlib", "the picture")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentError(f"{path}: the picture's name must end in .png, .svg or .pdf")


def _peaks(places: Any, sizes: Any, starts: Any) -> tuple[Any, Any]:
    """The peak of each range of points, over all channels, in dB, so that one wrong sample still shows."""
    starts = np.unique(starts.astype(np.int64))
    peaks = np.maximum.reduceat(sizes.max(axis=1), starts)
    return places[starts], 20 * np.log10(np.maximum(peaks, 10 ** (_LOWEST / 20)))


def draw(path: Path, rows: list[Row], rate: float) -> None:
    rows = [row for row in rows if len(row[1]) > 3] or [
        ("too short to draw", np.zeros((4, 1)), np.zeros((4, 1)))
    ]
    figure = need("matplotlib.figure", "the picture").Figure(figsize=(11, 1.7 * len(rows) + 0.8))
    height = figure.get_figheight()
    figure.subplots_adjust(0.07, 0.55 / height, 0.98, 1 - 0.6 / height, wspace=0.12, hspace=0.55)
    axes = figure.subplots(len(rows), 2, squeeze=False)
    for (over_time, spectrum), (title, expected, got) in zip(axes, rows, strict=True):
        frames = len(expected)
        times, hertz = np.arange(frames) / rate, np.fft.rfftfreq(frames, 1 / rate)
        with np.errstate(all="ignore"):
            for (label, colour), x in zip(_COLOURS.items(), (expected, got - expected), strict=True):
                x, style = np.where(np.isfinite(x), x, 0), {"color": colour, "label": label, "linewidth": 0.9}
                bins = abs(np.fft.rfft(x, axis=0)) * 2 / frames
                over_time.plot(*_peaks(times, abs(x), np.linspace(0, frames - 1, _COLUMNS)), **style)
                spectrum.semilogx(*_peaks(hertz, bins, np.geomspace(1, len(hertz) - 1, _COLUMNS)), **style)
        over_time.set_title(title, loc="left", fontsize=10)
        over_time.set_ylabel("dBFS")
        for each in (over_time, spectrum):
            each.set_ylim(_LOWEST - 5, max(each.get_ylim()[1], 20))
            each.grid(alpha=0.3)
    axes[-1][0].set_xlabel("seconds")
    axes[-1][1].set_xlabel("Hz")
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="upper right", ncols=2, frameon=False)
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower())
    with writing(path) as file:
        file.write(picture.getvalue())
