"""Draw docs/benchmarks.svg from the first table of docs/benchmarks.md."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"


def main() -> None:
    """Draw a bar for each model's ratio, with a mark at its target."""
    section = PAGE.read_text("utf-8").partition("## Models")[2].partition("\n## ")[0]
    lines = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")]
    # Columns are found by their headings, so the table may have others.
    columns = {heading: cells for heading, *cells in zip(*lines, strict=True)}
    names, ratios, targets = (columns[heading] for heading in ("Workload", "Ratio", "Target"))
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [float(ratio) for ratio in ratios], height=0.65, color="#3b6ea5")
    for row, ratio in enumerate(ratios):
        axes.text(0.03, row, ratio, color="white", va="center")
    goals = [float(target.split(",")[0]) for target in targets]
    axes.scatter(goals, names, s=300, color="#e08a00", marker="|", label="Target")
    axes.axvline(1, color="#222222", linewidth=0.8, linestyle=":", label="Level with the peer")
    axes.invert_yaxis()
    axes.set_xlabel("The fastest peer's time over Hilt's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, markerscale=0.6)
    # Text stays text, and the same table gives the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hilt"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
