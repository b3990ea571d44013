"""python -m benchmarks.chart RESULTS.json CHART.svg: plots the results that `--json` saved."""

import json
import statistics
import sys
from pathlib import Path

PANELS = {
    "imagenet": "ImageNet training, images/s",
    "csv": "CSV, rows/s",
    "tf-example": "tf.train.Example, records/s",
    "tokens": "Shuffled tokens, rows/s",
    "video": "Video, files/s",
    "audio": "Audio clips, files/s",
}
MAX_PEERS = 3


def main(results, chart):
    import matplotlib.pyplot as plt

    scores = json.loads(Path(results).read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(3, 2, figsize=(9, 4.8), layout="constrained")
    for axis, (workload, title) in zip(axes.flat, PANELS.items(), strict=True):
        rates = {
            name: statistics.median(score["rates"]) for name, score in scores[workload].items()
        }
        names = sorted(rates, key=rates.get, reverse=True)
        ours = [name for name in names if name in ("stoker", "stoker_seek")]
        peers = [name for name in names if scores[workload][name]["role"] == "peer"][:MAX_PEERS]
        values = [rates[name] for name in ours + peers]
        bars = axis.barh(
            ours + peers, values, color=["#ea580c"] * len(ours) + ["#94a3b8"] * len(peers)
        )
        axis.bar_label(bars, [f"{v:,.{int(v < 100)}f}" for v in values], padding=3)
        axis.set(xticks=[], xlim=(0, 1.25 * max(values)), ylim=(4.5, -0.5))
        axis.set_title(title, loc="left", fontweight="bold", fontsize=10)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
