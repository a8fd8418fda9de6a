"""Rounds of formats 1 and 2, which kept their answers in `.issued.csv` and knew a category only by its name."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from scipy.special import softmax

from ...data.ids import UNLABELLED
from ...data.shards import Shards
from ...data.shards.manifest import digest
from ...data.sources.finder import plain_path
from ...data.sources.images import Unreadable, standardise, stored_side
from ...data.sources.tables import read_records
from ...data.split import draw_split
from ...data.taxonomy import Taxonomy
from ...errors import TaxoscopeError
from ...inference.rows import ALTERNATIVES
from ...storage import parse_json
from ..config import FINETUNE_STEPS
from ..round_files import Inputs, ModelAnswers, Options, stored_arrays
from ..rounds import DiscoveryRun
from .history import read_edits, read_history

_COLUMNS = ("path", "category", "confidence", "node", "unfamiliar", "quality", "duplicate_of")
_BY_DIGEST = re.compile(r"d(\d+)-(\d+)")


def issued_file(run: DiscoveryRun) -> Path:
    return run.folder / ".issued.csv"


def has_answers(run: DiscoveryRun) -> bool:
    return issued_file(run).exists()


def is_old(run: DiscoveryRun) -> bool:
    """Return whether an earlier release made the run's newest answers."""
    answered = (past for past in run.newest_first() if past.answers_file.exists() or has_answers(past))
    return not next((past.answers_file.exists() for past in answered), True)


def lacks_shards(run: DiscoveryRun) -> bool:
    """Return whether an old round read shards where they lay, and those have gone. Its model still predicts."""
    return not (run.inputs_file.exists() or (run.folder / run.record()["data"]).exists())


def _noted(run: DiscoveryRun) -> dict[str, Any]:
    file = run.photos / "contents.json"
    return parse_json(file.read_bytes(), file, 1) if file.exists() else {}


def inputs_of(run: DiscoveryRun) -> Inputs:
    """A round that noted no contents knows a photo as `dSIDE-DIGEST`, by its copy at that size, until it is found."""
    shards, noted = run.shards(), _noted(run).get("photos")
    paths, names = list(map(plain_path, shards.paths())), [*shards.manifest.classes, ""]
    labels = [names[label] for label in shards.index["label"].tolist()]
    if noted:
        contents, own = ([noted[path][field] for path in paths] for field in (0, 1))
    else:
        side = stored_side(run.config().model.image_size) * run.photos.exists()
        contents = [f"d{side}-{value}" for value in shards.index["digest"].tolist()]
        replaced = {plain_path(edit.path): edit.replaced for edit in read_edits(run)}
        own = [replaced.get(path, label) for path, label in zip(paths, labels, strict=True)]
    chosen, standing_in = set[str](), set[str]()
    for entry in read_history(run.home):
        chosen |= {edit.key for edit in entry.chosen}
        standing_in |= {edit.key for _, edit in entry.edits}
    anchors = {
        image: label
        for image, (content, path, label) in enumerate(zip(contents, paths, labels, strict=True))
        if label and not own[image] and standing_in & {content, path} and not chosen & {content, path}
    }
    labels = ["" if image in anchors else label for image, label in enumerate(labels)]
    return Inputs.of_shards(shards, run.round, contents, own).model_copy(update={"labels": labels, "anchors": anchors})


def true_contents(keys: Iterable[str], photos: Mapping[str, Callable[[], bytes]]) -> dict[str, str]:
    """Return the content of each key of the form `dSIDE-DIGEST` that is among the `photos`, which are by content."""
    wanted = {key for key in keys if _BY_DIGEST.fullmatch(key)}
    found = {}
    for side in {int(key[1:].partition("-")[0]) for key in wanted}:
        for content, read in photos.items():
            with suppress(Unreadable, OSError):
                found[f"d{side}-{digest(standardise(read, side)[0] if side else read())}"] = content
    return {key: found[key] for key in sorted(wanted & found.keys())}


def _description(run: DiscoveryRun) -> dict[str, Any]:
    try:
        with safe_open(run.model_file, "np") as model:
            header = parse_json((model.metadata() or {}).get("taxoscope", ""), run.model_file, 2)
    except SafetensorError:
        raise TaxoscopeError(f"{run.model_file} is damaged. Restore it.") from None
    return parse_json(header["whole"], run.model_file, 1) if "whole" in header else header


def features_of(findings: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Format 1 kept no features, so there images are alike if their probabilities are."""
    return findings["ids"], np.sqrt(findings["targets"])


def _hidden(run: DiscoveryRun, shards: Shards) -> np.ndarray:
    """Return which labels were kept from the model. Those of a benchmark are drawn again."""
    pools = draw_split(shards, run.config().split, needs_labels=False).pools
    return np.asarray((shards.index["label"] != UNLABELLED) & (pools.labels == UNLABELLED))


def answers_of(run: DiscoveryRun) -> ModelAnswers:
    shards, description, file = run.shards(), _description(run), issued_file(run)
    paths, names, tree = list(shards.paths()), description["categories"], Taxonomy(description["taxonomy"])
    issued = [row for _, row in read_records(file, _COLUMNS[:4], _COLUMNS)]
    if len(issued) != len(paths):
        raise TaxoscopeError(f"{file} is damaged. Remove it and {run.results_file}, and run `discover` again.")
    rows = [issued[place] for place in np.argsort(sorted(range(len(paths)), key=paths.__getitem__))]
    numbers, images = {name: n for n, name in enumerate(names)}, {plain_path(path): n for n, path in enumerate(paths)}
    category = np.array([numbers[row["category"]] for row in rows])
    confidence, placed = np.array([row["confidence"] for row in rows], np.float32), np.full(len(names), np.nan)
    chances = np.zeros((len(paths), len(names)), np.float16)
    chances[np.arange(len(paths)), category] = confidence
    with stored_arrays(run.findings_file) as findings:
        chances[findings["ids"]], doubts = findings["targets"], findings["doubts"]
        if "memory.rows" in findings:  # A labelled image's target is its label, which hides what else it may be.
            labelled = findings["labelled"][findings["counted"]]
            given, features = findings["ids"][findings["counted"]][labelled], findings["memory.rows"][labelled]
            cosines = features.astype(np.float32) @ findings["head.prototypes"].T
            chances[given] = softmax(findings["head.sharpness"] * cosines + findings["head.log_prior"], axis=1)
            category[given], confidence[given] = chances[given].argmax(axis=1), chances[given].max(axis=1)
        for new, parent in enumerate(findings["parents"].tolist(), len(description["known"])):
            placed[new] = findings["head.ancestry"][new, Taxonomy(description["tree"]).index[parent]]
    ranked = (-chances).argsort(axis=1, kind="stable")[:, :ALTERNATIVES]
    return ModelAnswers(
        ids=np.array(names),
        names=np.array(names),
        placed=placed,
        edges=np.array(description["taxonomy"]),
        hidden=_hidden(run, shards),
        category=category,
        confidence=confidence,
        node=np.array([tree.index.get(row["node"], 0) for row in rows]),
        unfamiliar=np.array([{"true": 1, "false": 0}.get(row["unfamiliar"], -1) for row in rows]),
        quality=np.array([row["quality"] for row in rows]),
        copy_of=np.array([images.get(plain_path(row["duplicate_of"]), -1) for row in rows]),
        ranked=ranked,
        chances=np.take_along_axis(chances, ranked, axis=1),
        doubts=doubts[(-doubts[:, 2]).argsort(kind="stable")],
        knows_labels=np.array(False),
    )


def upgraded_findings(findings: Mapping[str, np.ndarray], run: DiscoveryRun) -> dict[str, Any]:
    """Return the arrays of `survey.npz`, with those that an earlier format lacks."""
    if "estimate" in findings:
        return dict(findings)
    images = len(run.shards().index)
    absent = {"limits": "null", "faults.quality": np.full(images, ""), "faults.copy_of": np.full(images, -1)}
    ranked = (-(targets := findings["targets"])).argsort(axis=1, kind="stable")[:, :ALTERNATIVES]
    return {
        **absent,
        "counted": np.arange(len(findings["ids"])),
        **findings,
        "ranked": ranked,
        "chances": np.take_along_axis(targets, ranked, axis=1),
        "estimate": json.dumps(run.record()["estimate"]),
    }


def options_of(run: DiscoveryRun, last: DiscoveryRun, usual: Mapping[str, Any]) -> Options:
    """Format 1 noted no options, so they are read off its `last` round. `usual` are the recipe's settings."""
    found = last.config().flat() | ({"classes": "auto"} if last.record()["estimate"]["used"] else {})
    options, drawn = Options(labels="" if run.labels_file.exists() else None), False
    with suppress(TaxoscopeError):
        manifest = (shards := last.shards()).manifest
        drawn = bool((shards.index["label"][: manifest.counts["train"]] != UNLABELLED).all())
        options.taxonomy, options.skip_bad = "" if manifest.taxonomy else None, bool(manifest.skipped)
    sections = ("seed", "classes", "method.", "train.", "split.")
    options.settings = {
        key: found[key]
        for key, value in {**usual, "train.steps": FINETUNE_STEPS}.items()
        if key.startswith(sections) and found.get(key, value) != value and (drawn or key != "split.known_classes")
    }
    options.label_level = _noted(last).get("label_level")
    return options
