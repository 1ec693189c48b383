"""Draws each table of FOLDER/results.json as FOLDER/NAME.svg: `plot.py FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LEVADA, OTHER = "#1769aa", "#9e9e9e"
BAR_INCHES = 0.28

Bar = tuple[str, dict[str, Any]]


def bars_by_unit(rows: list[dict[str, Any]]) -> dict[str, list[Bar]]:
    panels: dict[str, list[Bar]] = {}
    for row in rows:
        bars = panels.setdefault(row["unit"], [])
        for bar in [(LEVADA, row["levada"]), (OTHER, row["beside"])]:
            if bar[1] and bar not in bars:
                bars.append(bar)
    return panels


def draw(axes: Any, unit: str, bars: list[Bar]) -> None:
    for place, (colour, side) in enumerate(bars):
        low, high = side["spread"] or [side["value"]] * 2
        axes.barh(place, side["value"], color=colour)
        axes.plot([low, high], [place, place], color="black", linewidth=1)
        if side["p99_ms"] and unit == "ms":
            axes.plot(side["p99_ms"], place, "x", color="black")
    values = [side["value"] for _, side in bars]
    if 0 < 20 * min(values) < max(values):
        axes.set_xscale("log")
    names = [f"{side['name'].replace('`', '')}: {side['value']:,.4g}" for _, side in bars]
    axes.set_yticks(range(len(bars)), names)
    axes.invert_yaxis()
    axes.set_xlabel(unit)


def main() -> None:
    folder = Path(sys.argv[1])
    for table in json.loads((folder / "results.json").read_bytes())["tables"]:
        if not (panels := bars_by_unit(table["rows"])):
            continue
        heights = [len(bars) + 2 for bars in panels.values()]
        figure = Figure(figsize=(9, 0.6 + BAR_INCHES * sum(heights)), layout="constrained")
        figure.suptitle(f"{table['name']} (bar: median, line: spread, cross: p99)")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for index, (unit, bars) in enumerate(panels.items()):
            draw(grid[index][0], unit, bars)
        figure.savefig(folder / f"{table['name']}.svg")


if __name__ == "__main__":
    main()
