"""A few steps of each method, which the pretend GPU and a real one are both compared with the CPU on."""

import json

from helpers import SHORT

FEW = SHORT | {"train.steps": 4, "train.batch_size": 4, "method.sweep_every": 2, "checkpoint.every": 2}
STEADY = {"model.zero_init_last": True}  # from 1, batch normalisation of so few images inflates rounding
# A recipe, its settings, and the graphs that a step replays. Those with none have a pretrained backbone.
METHODS = [
    ("digits_tida", {"method.prior": "estimated", "train.zero_stage": 2}, 3),
    ("digits_tida", {"method.imbalance": 3, "train.zero_stage": 1, "classes": "auto"}, 3),
    ("cifar100_trssl", STEADY | {"model.backbone": "test_resnet", "train.lr": 0.01}, 3),
    ("cifar100_gcd_tida", {"method.cache_views": 2, "train.lr": 0.003}, 0),  # or batch norm inflates rounding
    ("cifar100_simgcd", {}, 0),
    ("cifar100_hier_taxogcd", {}, 0),
    ("cifar100_hier_taxoscope", {}, 0),
]


def small(recipe, settings, vit_folder):
    settings = FEW | {"train.precision": "fp32", "split.known_classes": 2, "split.label_fraction": 0.5} | settings
    if vit_folder:
        settings |= {"model.backbone": str(vit_folder), "model.image_size": 32}
    if recipe.endswith(("gcd", "taxoscope")):
        settings = {key: value for key, value in settings.items() if "sweep" not in key}
    return settings


def launch(run):
    return json.loads((run / "run.json").read_text())["launches"][-1]
