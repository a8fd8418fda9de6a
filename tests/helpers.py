"""What tests of several parts share: stand-in images, and the command line as users run it."""

import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
TAXOSCOPE = [sys.executable, "-m", "taxoscope"]
# A few steps with every part in play: a sweep, scores on the way, and several checkpoints.
SHORT = {
    "train.steps": 20,
    "train.batch_size": 16,
    "method.sweep_every": 6,
    "method.sweep_views": 2,
    "checkpoint.every": 7,
    "log.every": 1,
    "log.evaluate_every": 10,
    "tracking.enabled": False,
}


def train_arguments(data, run, settings=None, recipe="digits_tida"):
    overrides = [f"{key}={value}" for key, value in (SHORT | (settings or {})).items()]
    return ["train", recipe, "--data", str(data), "--run", str(run), *overrides]


def command(*arguments, status=0, prefix=TAXOSCOPE, env=None, cwd=None):
    done = subprocess.run(
        [*map(str, prefix), *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def start(*arguments, env=None):
    return subprocess.Popen(
        [*TAXOSCOPE, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | (env or {}),
    )


def wait_until(condition, seconds=240, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(pause)
    return found


def training_lines(run):
    path = run / "metrics.jsonl"
    lines = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [line for line in lines if "loss" in line]


def losses(run):
    return {line["step"]: line["loss"] for line in training_lines(run)}


def reached(run, step, process):
    def logged():
        assert process.poll() is None, process.stdout.read()
        return max(losses(run), default=0) >= step

    wait_until(logged)


def checkpoint_tensors(run, step):
    shards = (run / f"checkpoints/step-{step}").glob("*.safetensors")
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def assert_same_bits(first, second):
    assert first and first.keys() == second.keys()
    assert [name for name in first if first[name].tobytes() != second[name].tobytes()] == []


def picture(path, seed, size=(12, 12), tint=0, colour=None):
    """Noise over a colour that `tint` picks, so that classes can be learned and no two images are alike."""
    colour = np.random.default_rng(tint).integers(0, 200, 3) if colour is None else colour
    pixels = colour + np.random.default_rng([seed, tint]).integers(0, 56, (size[1], size[0], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return path


def photo_folder(root, classes=4, train=10, test=3, size=(12, 12), suffix="png", names=None):
    for number, name in enumerate(names or [f"class{number:02d}" for number in range(classes)]):
        for image in range(train + test):
            split = ("train" if image < train else "test") if test else ""
            picture(root / split / name / f"{image}.{suffix}", image, size, tint=number)
    return root


def random_tree(seed, nodes=25):
    """Edges of a tree of any shape, with chains of single children, and its leaves."""
    random = np.random.default_rng(seed)
    edges = [
        (f"n{random.integers(max(0, child - 1 - seed * 2), child):02d}", f"n{child:02d}") for child in range(1, nodes)
    ]
    edges += [("n00", "near"), ("n01", "far"), ("n01", "farther")]
    return edges, sorted({child for _, child in edges} - {parent for parent, _ in edges})


def ancestry(edges, node):
    """From the root down to `node`."""
    parents = {child: parent for parent, child in edges}
    return [*ancestry(edges, parents[node]), node] if node in parents else [node]


def photo(path, seed, tint, size=(32, 32)):
    """In one of eight colours that are far apart."""
    return picture(path, seed, size, tint, colour=[200 * (tint + 1 >> bit & 1) for bit in range(3)])


def unsorted_photos(root, known=("heron", "egret", "crane"), novel=2, labelled=6, unlabelled=14):
    """Returns the tint, and so the true class, of each path."""
    tints = {}
    for tint in range(len(known) + novel):
        for number in range(labelled + unlabelled):
            folder = known[tint] if tint < len(known) and number < labelled else "unlabelled"
            tints[path := f"{folder}/{tint}-{number}.png"] = tint
            photo(root / path, number, tint)
    return tints


TRAINED = {"train.steps": 5, "train.batch_size": 16}  # a round of `discover` that enters the loop


def small_discovery(vit_folder, **more):
    return {"model.backbone": str(vit_folder), "model.image_size": 32, **more}


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def categories(rows, tints):
    """The categories that each true class was given."""
    return [sorted({rows[path]["category"] for path in tints if tints[path] == t}) for t in sorted(set(tints.values()))]
