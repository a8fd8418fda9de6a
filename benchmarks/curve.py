"""All and Novel against steps for a run of `cifar100_simgcd`, beside a public run's curve and two other methods.

python -m benchmarks.curve SIMGCD_RUN TAXOSCOPE_RUN PLOT.png
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from taxoscope.records.run import Run

from .gcd_table import k_means

# These are from the log and README of gildas-ev/simgcd-reimplementation at c278d04, which trains DINO ViT-B/16.
PUBLIC = {
    "step": (390, 2_340, 10_140, 39_390, 78_000),
    "all": (56.8, 62.4, 72.5, 78.8, 79.1),
    "novel": (26.6, 27.2, 53.3, 73.6, 75.4),
}


def scores_by_step(run: Run) -> dict[str, tuple[float, ...]]:
    scored = [line for line in run.lines()[0] if "novel" in line]
    return {name: tuple(line[name] for line in scored) for name in PUBLIC}


def main(simgcd: str, taxoscope: str, plot: str) -> None:
    run, short_run = Run(Path(simgcd)).require(), Run(Path(taxoscope)).require()
    curve, short, short_steps = scores_by_step(run), short_run.results(), short_run.config().train.steps
    baseline = k_means(run.folder, run.config().seed)["k_means"]
    for row, scores in (("k_means", baseline), ("simgcd", run.results()), ("taxoscope", short)):
        print(f"{row}: " + ", ".join(f"{name} {scores[name]:.1f}" for name in ("all", "seen", "novel")))

    figure = Figure(figsize=(9, 4.1), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), ("all", "novel"), strict=True):
        axes.plot(curve["step"], curve[name], color="tab:blue", label="SimGCD here")
        axes.plot(short_steps, short[name], "*", color="tab:green", markersize=12, label="Taxoscope's own method")
        axes.axhline(baseline[name], color="grey", linestyle=":", label="k-means on the frozen features")
        axes.plot(PUBLIC["step"], PUBLIC[name], "o--", color="tab:orange", label="Public SimGCD, on DINO ViT-B/16")
        axes.set(title=name.title(), xlabel="Steps", xscale="log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Images in the right category, %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
