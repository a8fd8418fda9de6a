"""The loss terms of the first 100 steps of `cifar100_simgcd`, beside those in the logs of five public runs.

python -m benchmarks.loss_terms RUN

The run needs `log.every=1`.
"""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from taxoscope.methods.settings import GcdSettings
from taxoscope.records.run import Run

WINDOW = 10  # steps
# These are from results/seed*/train.log in gildas-ev/simgcd-reimplementation, which calls the steps 49 and 99.
# Each value is of one batch. The seeds are 42 (at commit c278d04), and 7, 13, 35 and 56 (at 4cafaa6).
PUBLIC = {
    50: {
        "cross_entropy": (1.497, 1.598, 1.090, 1.458, 1.372),
        "supcon": (3.019, 1.827, 1.477, 2.144, 1.937),
        "info_nce": (4.681, 4.710, 4.732, 4.730, 4.672),
        "distillation": (1.917, 2.064, 1.959, 1.964, 2.007),
        "mean_entropy": (4.458, 4.517, 4.490, 4.489, 4.493),
    },
    100: {
        "cross_entropy": (1.299, 1.545, 1.129, 1.329, 1.208),
        "supcon": (2.025, 1.549, 1.251, 1.577, 1.828),
        "info_nce": (4.701, 4.721, 4.676, 4.704, 4.688),
        "distillation": (1.890, 1.881, 1.853, 1.926, 1.787),
        "mean_entropy": (4.525, 4.443, 4.515, 4.521, 4.500),
    },
}


def unweighted(line: Mapping[str, float], settings: GcdSettings, classes: int) -> dict[str, float]:
    """Our log has each term times its weight, and the entropy as its distance from log K."""
    return {
        "cross_entropy": line["loss_label"] / settings.label_weight,
        "supcon": line["loss_supcon"] / settings.supcon_weight,
        "info_nce": line["loss_contrast"] / settings.contrast_weight,
        "distillation": line["loss_distil"] / settings.distil_weight,
        "mean_entropy": math.log(classes) - line["loss_entropy"] / (settings.distil_weight * settings.entropy_weight),
    }


def _summary(values: list[float] | tuple[float, ...]) -> str:
    return f"{fmean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main(folder: str) -> None:
    run = Run(Path(folder)).require()
    config, lines = run.config(), {line["step"]: line for line in run.lines()[0] if "loss" in line}
    for last, public in PUBLIC.items():
        steps = range(last - WINDOW + 1, last + 1)
        if not lines.keys() >= set(steps):
            sys.exit(f"{folder} has not logged steps {steps[0]} to {last}. Train it that far, with log.every=1.")
        terms = [unweighted(lines[step], config.method, config.classes) for step in steps]
        for name, theirs in public.items():
            ours = _summary([term[name] for term in terms])
            print(f"Step {last}, {name}: here {ours}, public {_summary(theirs)}, public seed 42 {theirs[0]:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
