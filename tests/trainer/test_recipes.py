import json
import math

import pytest
from helpers import ROOT, in_one_rank, photo_folder

import taxoscope
from taxoscope.data.taxonomy import Taxonomy
from taxoscope.methods.backbones import build_backbone
from taxoscope.methods.settings import ModelSettings
from taxoscope.methods.tida.network import Network
from taxoscope.trainer import recipes
from taxoscope.trainer.schedule import learning_rate

GENERIC, FINE_GRAINED = ("cifar10", "cifar100", "tinyimagenet"), ("pets", "aircraft", "cars")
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
    "cifar100_simgcd": (78_000, 0, 0.1, 0.1, 1e-4),
}
OWN = {
    "cifar100_gcd_tida": (20_480, 1024, 0.001, 0.1, 0.001),
    "digits_tida": (600, 30, 0.001, 0.03, 0.001),
    "discover": (300, 30, 1e-4, 0.1, 1e-4),
}


@pytest.mark.parametrize("name", recipes.names())
def test_pitfall_2_each_recipes_schedule_and_sources(name):
    config, (steps, peak_step, *rates) = recipes.load(name), (SCHEDULES | OWN)[name]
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
        network = Network(backbone, method, 100)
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


@pytest.mark.parametrize("pretrained", [False, True])
def test_pitfall_8_every_recipe_takes_two_steps_and_is_scored(tmp_path, vit_folder, pretrained):
    """From scratch, with their own backbones and image sizes."""
    kinds = {"cifar100": Taxonomy.named("cifar100_hier").leaves, "awa2": Taxonomy.named("awa2").leaves}
    for kind, names in kinds.items() if pretrained else [("few", list("abcd"))]:
        taxoscope.pack(photo_folder(tmp_path / kind, names=names, train=3, test=1), tmp_path / f"{kind}.shards")
    names = [name for name in recipes.names() if recipes.load(name).augment.bicubic == pretrained]
    settings = ["train.steps=2", "train.batch_size=4", "log.every=1", "tracking.enabled=false"]
    settings += [f"model.backbone={vit_folder}", "model.image_size=32"] * pretrained
    script = """
        import pathlib, shutil
        for name in json.loads(sys.argv[1]):
            data = next(pathlib.Path().glob(f"{name.partition('_')[0]}.shards"), None) or max(pathlib.Path().glob("*.shards"))
            results = taxoscope.train(name, data, "run", overrides=sys.argv[2:])
            print(json.dumps([name, results["all"], open("run/metrics.jsonl").read().count('"loss"')]), flush=True)
            shutil.rmtree("run")
    """
    lines = [
        json.loads(line) for line in in_one_rank(script, json.dumps(names), *settings, cwd=tmp_path).stdout.splitlines()
    ]
    assert [name for name, score, steps in lines if score > 0 and steps == 2] == names and len(names) > 8
