"""Pack CIFAR-100 again with its classes in another order, which decides the known classes and the long tail.

python -m benchmarks.shuffled CIFAR100_SHARDS SEED OUT
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import taxoscope
from taxoscope.data.shards import Shards


def main(cifar: str, seed: str, out: str) -> None:
    shards = Shards(cifar)
    names, labels = shards.manifest.classes, shards.index["label"]
    order = sorted(names)
    random.Random(int(seed)).shuffle(order)
    renamed = {name: f"c{place:02d}{name}" for place, name in enumerate(order)}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (path, image) in enumerate(zip(shards.paths(), shards.read(np.arange(len(labels))), strict=True)):
            part = "train" if number < shards.manifest.counts["train"] else "test"
            (folder := Path(scratch, part, renamed[names[labels[number]]])).mkdir(parents=True, exist_ok=True)
            (folder / Path(path).name).write_bytes(image)
        taxoscope.pack(scratch, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
