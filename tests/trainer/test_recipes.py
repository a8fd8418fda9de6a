import math
import shutil

import numpy as np
import pytest
from helpers import ROOT, losses, photo_folder
from scipy.optimize import linear_sum_assignment

import taxoscope
from taxoscope.data.taxonomy import Taxonomy
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.methods.method import Categories
from taxoscope.methods.settings import ModelSettings
from taxoscope.methods.tida.network import Network
from taxoscope.trainer import recipes
from taxoscope.trainer.schedule import learning_rate

GENERIC, FINE_GRAINED = ("cifar10", "cifar100", "tinyimagenet"), ("pets", "aircraft", "cars")
SSB = {"cub": 5994, "cars_ssb": 8144, "aircraft_ssb": 6667, "herbarium19": 34_225}  # training images
# The steps, the step of the peak, and the rates at the start, the peak and the end.
SCHEDULES = {
    **{f"{data}_tida": (204_800, 10_240, 0.001, 0.5, 0.001) for data in (*GENERIC, "imagenet100")},
    **{f"{data}_tida": (204_800, 10_240, 0.001, 1.5, 0.001) for data in FINE_GRAINED},
    **{f"{data}_trssl": (204_800, 10_240, 0.001, 0.1, 0.001) for data in GENERIC},
    **{f"{data}_trssl": (102_400, 10_240, 0.001, 0.1, 0.001) for data in (*FINE_GRAINED, "imagenet100")},
    **{
        f"{data}_{method}": (200 * (images // batch), 0, 0.1, 0.1, 1e-4)
        for data, images in (("cifar100_lt", 10_847), ("cifar100_hier", 50_000), ("awa2_lt", 24_622))
        for method, batch in (("simgcd", 128), ("taxogcd", 256))
    },
    "imagenet100_simgcd": (200 * (127_000 // 128), 0, 0.1, 0.1, 1e-4),
    "imagenet1k_simgcd": (200 * (1_281_167 // 1024), 0, 0.8, 0.8, 8e-4),
    "cifar100_simgcd": (78_000, 0, 0.1, 0.1, 1e-4),
    **{f"{data}_simgcd": (200 * (images // 128), 0, 0.1, 0.1, 1e-4) for data, images in SSB.items()},
}
OWN = {
    "cifar100_gcd_tida": (20_480, 1024, 0.001, 0.1, 0.001),
    **{f"{data}_taxoscope": (600, 30, 0, 0.03, 0) for data in (*SSB, "cifar100_lt")},
    **{f"{data}_taxoscope": (1500, 75, 0, 0.03, 0) for data in ("cifar100", "cifar100_hier")},
    "imagenet1k_tida": (61_440, 3072, 0.001, 1.4, 0.001),
    "imagenet1k_taxoscope": (6000, 300, 0, 0.08, 0),
    "inat21_taxoscope": (12_000, 600, 0, 0.08, 0),
    "digits_simgcd": (600, 30, 1e-4, 0.03, 1e-4),
    "digits_tida": (600, 30, 0.001, 0.03, 0.001),
    "discover": (300, 30, 1e-4, 0.1, 1e-4),
}


@pytest.mark.parametrize("name", recipes.names())
def test_each_recipe_has_its_papers_schedule_and_names_its_source(name):
    config = recipes.load(name, ["method.finetune=true"] * (name == "discover"))  # which otherwise trains nothing
    steps, peak_step, *rates = (SCHEDULES | OWN)[name]
    assert config.train.steps == steps
    assert [learning_rate(step, config.train) for step in (0, peak_step, steps - 1)] == pytest.approx(rates)
    assert name in OWN or (config.published.source and config.departures)


def test_the_schedule_is_linear_and_then_a_cosine_at_any_length():
    short = recipes.load("cifar100_tida", ["train.steps=41"]).train
    expected = [0.001 + 0.499 / 3, 0.5, 0.001 + 0.499 * (1 + math.cos(math.pi / 37)) / 2]
    assert [learning_rate(step, short) for step in (1, 3, 4)] == pytest.approx(expected)


def test_the_rows_of_tidas_table_3():
    backbone, found = build_backbone(ModelSettings(backbone="small_cnn", image_size=8)), {}
    for line in (ROOT / "slurm/tables/tida3.txt").read_text().splitlines()[1:]:
        row, *overrides = line.partition("#")[0].split()
        method = recipes.load("cifar100_tida", overrides).method
        network = Network(backbone, method, Categories(100, ()))
        found[row] = network.sizes[1:], [level for level in network.levels[1:] if getattr(method, f"align_{level}")]
    assert found == {
        "a": ([], []),
        "b": ([20], []),
        "c": ([20], ["coarse"]),
        "d": ([200], []),
        "e": ([200], ["fine"]),
        "f": ([100, 100], ["coarse", "fine"]),
        "g": ([20, 200], []),
        "h": ([20, 200], ["coarse", "fine"]),
    }


@pytest.mark.parametrize("name", recipes.names())
def test_every_recipe_takes_two_steps_and_is_scored(name, rank, once, tmp_path, vit_folder):
    """Those that train from scratch keep their own backbones and image sizes."""
    settings = ["train.steps=2", "train.batch_size=4", "log.every=1", "tracking.enabled=false"]
    kind, classes = "few", list("abcd")
    if recipes.load(name).augment.bicubic:
        settings += [f"model.backbone={vit_folder}", "model.image_size=32"]
        kind = "awa2" if name.startswith("awa2") else "cifar100_hier"
        classes = Taxonomy.named(kind).leaves
    if kind != "few" and not isinstance(recipes.load(name).split.known_classes, int):  # meant for other classes
        settings.append("split.known_classes=80")
    data = once(kind, lambda out: taxoscope.pack(photo_folder(tmp_path / "in", names=classes, train=3, test=1), out))
    results = rank(taxoscope.train, name, data, tmp_path / "run", overrides=settings)
    with np.load(tmp_path / "run/evaluation.npz") as tallies:
        confusion = tallies["images_target"]
    # One test image a class or, under GCD, the three of each class less half of the known classes' (2, or 80).
    images = (9 if kind == "few" else 180) if recipes.load(name).split.protocol == "gcd" else len(classes)
    assert (len(confusion), confusion.sum(), results["images"]) == (len(classes), images, images)
    assert results["all"] == pytest.approx(100 * confusion[linear_sum_assignment(-confusion)].sum() / images)
    assert list(losses(tmp_path / "run")) == [1, 2]
    shutil.rmtree(tmp_path / "run")  # a ResNet-50's checkpoint is large
