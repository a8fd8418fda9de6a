"""Does TIDA's hierarchy help? Rows a, g and h of its Table 3, on four CIFAR-100 superclasses. Running it again resumes.

python -m benchmarks.hierarchy CIFAR100_SHARDS RUNS scratch|pretrained SEEDS [KEY=VALUE ...]
"""

import sys
from pathlib import Path

import taxoscope
from taxoscope.data.taxonomy import Taxonomy
from taxoscope.launcher import api
from taxoscope.trainer.recipes import settings_in
from taxoscope.trainer.tracking.tables import as_markdown

from .photos import SMALL

SUPERCLASSES = ("flowers", "fish", "large_carnivores", "vehicles_1")
TABLE = Path(__file__).parents[1] / "slurm/tables/tida3.txt"
KINDS = {
    "scratch": ("cifar100_tida", SMALL | {"model.image_size": 16, "train.steps": 1500, "train.batch_size": 48}),
    "pretrained": (
        "cifar100_gcd_tida",
        {
            "model.backbone": "facebook/dinov2-small",
            "model.image_size": 126,
            "method.cache_views": 2,
            "split.known_classes": 10,
            "split.per_class": 200,
            "train.steps": 200,
            "train.batch_size": 48,
        },
    ),
}


def main(shards: str, runs: str, kind: str, seeds: str, *overrides: str) -> None:
    (folder := Path(runs)).mkdir(parents=True, exist_ok=True)
    if not (data := folder / "shards").exists():
        names = sorted(
            child for parent, child in Taxonomy.named("cifar100_superclasses").edges if parent in SUPERCLASSES
        )
        (folder / "classes.txt").write_text("\n".join(names))
        taxoscope.pack(shards, data, classes=folder / "classes.txt")
    rows = {
        name: rest for name, *rest in (line.partition("#")[0].split() for line in TABLE.read_text().splitlines()[1:])
    }
    recipe, sizes = KINDS[kind]
    for seed in seeds.split(","):
        for row in "agh":
            settings = sizes | dict(word.split("=") for word in rows[row])
            settings |= {"seed": seed, "train.precision": "fp32", "tracking.enabled": False}
            settings |= settings_in(overrides)
            taxoscope.train(recipe, data, folder / f"{kind}-{row}-{seed}", overrides=settings)
    print(as_markdown(api.compare(*sorted(run.parent for run in folder.glob(f"{kind}-*/results.json")))))


if __name__ == "__main__":
    main(*sys.argv[1:])
