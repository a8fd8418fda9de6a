"""What a round was given, and what its model answered. Both follow the image ids of the round's shards.

A photo is named by its content, and a category by an id that outlasts its name.
"""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from pydantic import BaseModel

from ..data.shards import Shards
from ..errors import TaxoscopeError
from ..storage import read_checked, replacing
from .run import FORMAT


class Inputs(BaseModel):
    format: int = FORMAT
    round: int
    paths: list[str]
    trained_on: int  # how many of the first images are not in the test folder
    contents: list[str]
    own: list[str]  # the category of each image by its folder or the user's table, or ""
    labels: list[str]  # the same after the corrections
    anchors: dict[int, str] = {}  # unlabelled images that stand for a category, which stay the model's guesses
    ids: dict[str, str]  # of the classes, by name
    before: list[tuple[str, float] | None] = []  # the model's last category for each image, by name, and its confidence
    used_names: list[str] = []  # which no new category may get
    candidates: dict[str, str] = {}  # the names to suggest, each with its parent or ""

    @classmethod
    def of_shards(cls, shards: Shards, round: int, contents: list[str], labels: list[str]) -> "Inputs":
        """Return the inputs of a round that has no corrections, and whose ids are its classes' names."""
        paths, ids = list(shards.paths()), {name: name for name in shards.manifest.classes}
        about: dict[str, Any] = {"round": round, "paths": paths, "trained_on": shards.manifest.counts["train"]}
        return cls(**about, contents=contents, own=labels, labels=labels, ids=ids)

    def save(self, path: Path) -> None:
        with replacing(path) as scratch:
            scratch.write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Inputs":
        return cls(**read_checked(path, cls, FORMAT))


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


@contextmanager
def stored_arrays(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with np.load(path, allow_pickle=False) as stored:
            yield stored
    except (BadZipFile, zlib.error, ValueError, EOFError, KeyError, TypeError, NotImplementedError, OSError):
        raise TaxoscopeError(
            f"{path} is missing or damaged. Restore it, or remove it and results.json and run `discover` again."
        ) from None


class ModelAnswers(NamedTuple):
    """What the model takes each image for, whether or not that has a label."""

    ids: np.ndarray  # of the categories
    names: np.ndarray  # that they had in this round
    placed: np.ndarray  # the chance that a new category's parent in a given tree is right, or NaN
    edges: np.ndarray  # (edges, 2): the tree, as parents and children
    hidden: np.ndarray  # whether an image's label is kept from the model, for scoring
    category: np.ndarray
    confidence: np.ndarray
    node: np.ndarray  # its number in the tree
    unfamiliar: np.ndarray  # 1 or 0, or -1 if it was not computed
    quality: np.ndarray
    copy_of: np.ndarray
    ranked: np.ndarray  # (images, alternatives): the likeliest categories
    chances: np.ndarray  # of those
    doubts: np.ndarray  # rows of a labelled image, a likelier category and its chance, the likeliest mistake first
    knows_labels: np.ndarray  # one flag: whether `predict` gives a photo of a class's folder that label
    suggestions: np.ndarray = np.zeros((0, 4), str)  # rows of a category's name, a name for it, its parent and a score

    def save(self, path: Path) -> None:
        save_arrays(path, self._asdict())

    @classmethod
    def load(cls, path: Path) -> "ModelAnswers":
        with stored_arrays(path) as stored:
            return cls(*(stored[name] for name in cls._fields))


class Options(BaseModel):
    """What a run keeps of its commands. A path within the run is relative to it, and "" means the run's own copy."""

    format: int = 1
    run: str | None = None  # where the run's folder was
    labels: str | None = None
    taxonomy: str | None = None
    names: str | None = None
    skip_bad: bool = False
    label_level: int | None = None
    label_key: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    keep_classes: list[str] = []
    settings: dict[str, Any] = {}

    @classmethod
    def load(cls, path: Path) -> "Options":
        return cls(**read_checked(path, cls, 1, "Remove it, and give the options again."))
