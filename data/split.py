"""The open-world split: which labels training sees, and which images are scored."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import TaxoscopeError
from .ids import UNLABELLED, Ids
from .known import known_numbers
from .randomness import SampleRng
from .settings import SplitSettings
from .shards import Shards
from .subsets import hold_out, thin, thin_scored
from .taxonomy import Taxonomy

HELD_OUT = "held-out training images"
MAX_OVERLAP = 0.01  # of the scored images; CIFAR-100 itself repeats about 0.1% of its test set


@dataclass(frozen=True)
class Pools:
    """All that training may know. Hidden labels are not in it."""

    labelled: Ids
    unlabelled: Ids
    labels: Ids  # by image id: a known class's number, or UNLABELLED
    known: tuple[str, ...]
    tree: Taxonomy | None = None  # every internal node, and the known leaves alone


@dataclass(frozen=True)
class Split:
    protocol: str
    pools: Pools
    classes: tuple[str, ...]  # the known classes, then the others
    scored: Ids
    truth: Ids  # of the scored images, numbered as in `classes`
    scored_on: str
    drawn: bool  # False if the data came partly labelled, and its labels are used as they are
    hash: str
    tree: Taxonomy | None

    def record(self) -> dict[str, Any]:
        return {
            "hash": self.hash,
            "known": list(self.pools.known),
            "labelled": len(self.pools.labelled),
            "unlabelled": len(self.pools.unlabelled),
            "scored": len(self.scored),
            "scored_on": self.scored_on,
        }

    def scoring(self, shards: Shards, ids: Ids, scored_on: str) -> "Split":
        """The same classes, scored on other labelled images."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        truth = np.array([numbers[name] for name in shards.manifest.classes])[shards.index["label"][ids]]
        fingerprint = hashlib.sha256(self.hash.encode() + shards.index["digest"][ids].tobytes()).hexdigest()
        return replace(self, scored=ids, truth=truth, scored_on=scored_on, hash=fingerprint[:16])


def _keep_labels(ids: Ids, labels: Ids, settings: SplitSettings) -> Ids:
    """GCD labels a share of all known images together; the others a share of each class, rounded up."""
    order = SampleRng.at(ids, "labels", settings.seed).uniform("order").argsort()
    ids, labels = ids[order], labels[order]
    by_class = labels.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(labels[by_class])) + 1
    groups = [ids] if settings.protocol == "gcd" else np.split(ids[by_class], starts)
    kept = [group[: int(np.ceil(len(group) * settings.label_fraction - 1e-9))] for group in groups]
    return np.sort(np.concatenate([ids[:0], *kept]))


def _tree(shards: Shards, settings: SplitSettings, stored: Taxonomy | None) -> Taxonomy | None:
    classes = shards.manifest.classes
    if shards.manifest.taxonomy:
        return Taxonomy(shards.manifest.taxonomy).ending_at(classes)
    if settings.taxonomy is None:
        return None
    return (stored or Taxonomy.named(settings.taxonomy)).spelled_as(classes).ending_at(classes)


def _refuse_overlap(shards: Shards, train: Ids, scored: Ids) -> None:
    repeated = int(np.isin(shards.index["digest"][scored], shards.index["digest"][train]).sum())
    if repeated > MAX_OVERLAP * len(scored):
        raise TaxoscopeError(
            f"{repeated:,} of the {len(scored):,} test images in {shards.location} overlap its training images. "
            "Remove them and pack again, or score the training images openly with split.protocol=gcd."
        )


def draw_split(
    shards: Shards, settings: SplitSettings, stored_tree: Taxonomy | None = None, needs_labels: bool = True
) -> Split:
    """`stored_tree` is a run's own copy of `settings.taxonomy`, whose file may since have moved."""
    names, given = shards.manifest.classes, shards.index["label"].astype(np.int64)
    train, test = np.split(np.arange(len(given)), [shards.manifest.counts["train"]])
    if needs_labels and not (given[train] != UNLABELLED).any():
        remedy = "Sort some into class folders, and pack again."
        if shards.tars:
            remedy = "A label is a sample's .cls member, or the field of its .json that --label-key names. Give that."
        raise TaxoscopeError(f"{shards.location} has no labelled training images. {remedy}")
    drawn = bool((given[train] != UNLABELLED).all())
    present = np.unique(given[train][given[train] != UNLABELLED]).tolist()
    wanted = -(-len(names) // 2) if settings.known_classes is None else settings.known_classes
    known = known_numbers(names, wanted) if drawn else present
    order = known + sorted(set(range(len(names))) - set(known))
    truth = np.append(np.argsort(order), UNLABELLED)[given]

    scored, scored_on = test[given[test] != UNLABELLED], "test images"
    transductive = settings.protocol == "gcd" and drawn  # otherwise the unlabelled images have no labels to score
    if not transductive and len(scored):
        _refuse_overlap(shards, train, scored)
    elif not transductive and drawn:
        held_out = hold_out(shards, train, settings)
        train, scored, scored_on = train[~held_out], train[held_out], HELD_OUT
    if drawn:
        train = thin(shards, train, settings)
    scored = thin_scored(shards, scored, settings)

    labelled = train[np.isin(given[train], known)]
    if drawn:
        labelled = _keep_labels(labelled, given[labelled], settings)
    unlabelled = np.setdiff1d(train, labelled)
    if settings.unlabelled == "test":
        if transductive or not drawn:
            raise TaxoscopeError(
                "split.unlabelled=test needs fully labelled data, and a protocol that scores test images. Leave it out."
            )
        unlabelled, scored_on = scored, f"{scored_on}, trained on without their labels"
    if known and not len(labelled):
        raise TaxoscopeError("The known classes have no training images. Change split.known_classes.")
    if not len(unlabelled):
        raise TaxoscopeError(
            "The split leaves no unlabelled images. Lower split.known_classes or split.label_fraction."
        )
    if transductive:
        scored, scored_on = unlabelled, "unlabelled training images"

    labels = np.full(len(given), UNLABELLED)
    labels[labelled] = truth[labelled]
    classes = tuple(names[number] for number in order)
    fingerprint = hashlib.sha256(json.dumps([settings.protocol, classes, len(known)]).encode())
    for ids, numbers in ((labelled, labels), (unlabelled, labels), (scored, truth)):
        fingerprint.update(shards.index["digest"][ids].tobytes() + numbers[ids].astype("<i8").tobytes())
    if tree := _tree(shards, settings, stored_tree):
        fingerprint.update(json.dumps(tree.edges).encode())
    placing = tree.keeping(classes[: len(known)]) if tree and known else None  # only known classes show where things go
    pools = Pools(labelled, unlabelled, labels, classes[: len(known)], placing)
    return Split(
        settings.protocol,
        pools,
        classes,
        scored,
        truth[scored],
        scored_on,
        drawn,
        fingerprint.hexdigest()[:16],
        tree,
    )
