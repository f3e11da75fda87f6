"""Draws what `jetjax bench --json` printed: `python -m jetjax.bench.chart OUT RESULTS...`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

# Tokens a second: the best known for its commit 11563d1. See docs/performance.md.
_JETENGINE = {"NVIDIA H200": {"batch": 4451, "two-step": 7122, "long": 1885, "single": 164}}


def draw(results: Sequence[dict[str, Any]]) -> Figure:
    """Draws each workload as a share of its roofline, with its tokens a second."""
    figure = Figure((7, 1.2 + 0.42 * len(results)), layout="constrained")
    axes, device = figure.subplots(), results[0]["device"]
    others = _JETENGINE.get(device, {})
    series = {
        "jetjax": [result["tokens_per_second"] for result in results],
        "JetEngine, best known": [others.get(result["workload"]) for result in results],
    }
    for (name, speeds), shift in zip(series.items(), (-0.2, 0.2), strict=True):
        if known := [(place, speed) for place, speed in enumerate(speeds) if speed]:
            shares = [s / results[place]["roofline_tokens_per_second"] for place, s in known]
            bars = axes.barh([place + shift for place, _ in known], shares, 0.38, label=name)
            axes.bar_label(bars, [f"{speed:,.0f}" for _, speed in known], padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [result["workload"] for result in results])
    axes.set(xlim=(0, 1), xlabel="share of the roofline", title=f"Tokens a second on {device}")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="its suffix gives the format")
    parser.add_argument("results", type=Path, nargs="+")
    given = parser.parse_args(argv)
    try:
        results = [result for path in given.results for result in json.loads(path.read_bytes())]
        if not (results := [result for result in results if "roofline_share" in result]):
            raise ValueError("the files hold no workload's result")
        with matplotlib.rc_context({"svg.fonttype": "none"}):  # Text stays text.
            draw(results).savefig(given.out)
    except (OSError, TypeError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
