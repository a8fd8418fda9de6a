"""Writing other people's tars, and reading ours as other people would."""

import io
import json
import tarfile

import numpy as np
import webdataset
from PIL import Image


def samples(folder):
    """Path to (label, pixels), read by stock WebDataset."""
    found = {}
    for sample in webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False):
        notes = json.loads(sample["json"])
        found[notes["path"]] = notes["label"], np.asarray(Image.open(io.BytesIO(sample.get("png") or sample["jpg"])))
    return found


def labels(folder):
    return {path: label for path, (label, _) in samples(folder).items()}


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path
