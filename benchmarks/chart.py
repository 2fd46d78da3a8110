"""Draws docs/speed.png from benchmarks/results.csv. `python -m benchmarks.chart`"""

import csv
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

HERE = Path(__file__).parent
MODELS = {
    "minicpm4-0.5b": "MiniCPM4-0.5B",
    "minicpm4-8b": "MiniCPM4-8B",
    "gpt-oss-20b": "gpt-oss-20b",
    "gpt-oss-120b": "gpt-oss-120b",
    "mobius": "Mobius",
    "minicpm-moe-8x2b": "MiniCPM-MoE-8x2B",
    "openpangu-embedded-7b": "openPangu-Embedded-7B",
    "mistral-small-24b": "Mistral Small 24B",
}
SIDES = {
    "ours": ("fleetlm", "#1f6fb2"),
    "compiled": ("Transformers, compiled", "#7d7d7d"),
    "default": ("Transformers, default", "#c4c4c4"),
}


def main() -> None:
    with (HERE / "results.csv").open(newline="") as file:
        values = {(row["preset"], row["side"], row["measure"]): float(row["value"]) for row in csv.DictReader(file)}
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    line, ticks = 0.0, []
    for preset in MODELS:
        share_per_rate = values[preset, "ours", "batch 1, share of byte limit"] / values[preset, "ours", "batch 1"]
        ticks.append(line)
        for side, (_, colour) in SIDES.items():
            if rate := values.get((preset, side, "batch 1")):
                axes.bar_label(axes.barh(line, rate * share_per_rate, 0.9, color=colour), [f"{rate:,.0f}"], padding=3)
                line += 1
        line += 0.5
    axes.set_yticks(ticks, MODELS.values())
    axes.set(xlim=(0, 105), ylim=(line - 0.7, -0.8), title="Decoding at batch 1 on one H100, in tokens/s")
    axes.set_xlabel("% of the rate that memory bandwidth allows")
    axes.spines[["top", "right"]].set_visible(False)
    legend = [Patch(color=colour, label=label) for label, colour in SIDES.values()]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(HERE.parent / "docs/speed.png", dpi=110)


if __name__ == "__main__":
    main()
