"""The rounds of `discover`: packing the photos into the run's folder, and keeping what earlier rounds found."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..console import say, warn
from ..data.ids import UNLABELLED
from ..data.shards import Shards
from ..data.shards.manifest import POOLED
from ..data.shards.opening import is_shards, open_source
from ..data.shards.pack import write_folder
from ..data.shards.pool import Pool
from ..data.sources.images import stored_side
from ..data.sources.patterns import shown
from ..data.sources.summary import announce_classes
from ..data.taxonomy import Taxonomy
from ..errors import TaxoscopeError, some
from ..methods.settings import DiscoverSettings
from ..records.config import FINETUNE_STEPS, Config, validate, with_steps
from ..records.publishing import note_read, publish_copy
from ..records.run import Run
from ..storage import locked, refresh, replacing
from ..trainer.job import Job, prepare
from .corrections import Corrections, former_parents, gather_corrections, store_rejections
from .edits import REJECTIONS, issued_tree, read_moves, with_moves
from .given import Given, Wishes
from .identity import Photos
from .originals import note_origin
from .passed_back import edited_in_place, warn_of_unread_edits
from .sharing import lighten_last_round

if TYPE_CHECKING:
    from ..trainer.ranks.group import Group

_NO_INPUT = "0" * 64  # a fingerprint that still marks the folder as a run


def _require_unlabelled(name: str, labels: np.ndarray, config: Config) -> None:
    if (labels != UNLABELLED).all() and config.split.known_classes is None:
        raise TaxoscopeError(
            f"Every photo in {shown(name)} is labelled, so there is nothing to discover. Put unsorted photos into a "
            "folder named unlabelled or, to hide labels for a benchmark, set split.known_classes and "
            "split.label_fraction."
        )


def _given_tree(tree: Taxonomy, photos: Photos, run: Run, corrections: Corrections, inherited: bool) -> Taxonomy:
    """Without an earlier round's new categories, and with a place for each that has since been named."""
    source = photos.source
    tree = tree.spelled_as(source.names)
    stale = {name for name in tree.names if re.fullmatch(r"novel-\d+(\.\d+)?", name) and name not in source.names}
    edges = [edge for edge in tree.edges if stale.isdisjoint(edge)]
    present = {name.casefold() for edge in edges for name in edge}
    absent = {name for name in source.names if name.casefold() not in present}
    named = former_parents(photos, absent, run)
    named |= {edit.label: edit.parent for edit in corrections.edits if edit.label in absent}
    unplaced = sorted(name for name in absent - named.keys() if source.names[name] in source.labels)
    if inherited and unplaced:
        warn(f"the tree lacks {some(unplaced)}, now under its root. To move them, edit and pass back taxonomy.csv.")
        named |= dict.fromkeys(unplaced, tree.names[0])
    edges += [(parent if parent in tree.index else tree.names[0], label) for label, parent in named.items() if label]
    return Taxonomy(edges, tree.source)


def _newest(run: Run) -> Run:
    return next((past for past in run.newest_first() if past.started or past.photos.exists()), run)


def _tree(wishes: Wishes, last: Run, own_edges: Sequence[tuple[str, str]]) -> Taxonomy | None:
    if wishes.tree:
        return Taxonomy.named(str(wishes.tree))
    edges = Shards(str(last.photos)).manifest.taxonomy if wishes.keeps_tree and last.photos.exists() else None
    return Taxonomy(edges or own_edges) if edges or own_edges else None


def _moved(tree: Taxonomy | None, run: Run) -> Taxonomy | None:
    """A learned tree in which something was moved counts as given from then on."""
    if not (moves := read_moves(run.moves_file)):
        return tree
    say(f"Using the {len(moves):,} moves in {run.moves_file}. Delete that file to forget them.")
    if tree is None and (last := next((past for past in run.newest_first() if past.finished), None)):
        tree = issued_tree(last).ending_at(last.record()["split"]["known"])
    return tree and with_moves(tree, moves, run.moves_file)


def _pack(wishes: Wishes, run: Run) -> tuple[Corrections, Pool]:
    """Into the run's staging folder. Only the photos that no round has packed yet are decoded."""
    name, last, options, config = wishes.given.name, _newest(run), wishes.options, wishes.config
    with open_source(name, run.staging, "discover", options.label_level, options.label_key) as source:
        tree = _tree(wishes, last, source.edges)
        photos = Photos(source, Path(name), pool := Pool(run.shared, source))
        corrections = gather_corrections(photos, run, wishes)
        say(f"Found {len(source):,} photos in {shown(name)}.{source.note()}")
        announce_classes(source, last.record()["split"]["known"] if last.started else ())
        source.held_out[source.labels == UNLABELLED] = False  # only labelled images can be scored
        _require_unlabelled(name, source.labels[~source.held_out], config)
        (folder := run.staging / "shards").mkdir()
        photos.store(folder, options.label_level)
        store_rejections(corrections.edits, photos, folder)
        tree = _moved(tree and tree.spelled_as(source.names), run)
        tree = tree and _given_tree(tree, photos, run, corrections, inherited=wishes.given.taxonomy is None)
        side = stored_side(config.model.image_size)
        write_folder(folder, source, None, tree, side, options.skip_bad, run.skipped_file, pool)
    return corrections, pool


def _drop_unfinished(run: Run) -> None:
    for path in (run.record_file, run.config_file, run.metrics_file, run.tallies_file, run.model_file, run.survey_file):
        path.unlink(missing_ok=True)
    for path in (*run.checkpoints.glob("*"), run.photos):
        if path.is_dir() and re.fullmatch(r"\.photos|\.?(damaged-)?step-\d+(\.partial|-[0-9a-f]{6})?", path.name):
            shutil.rmtree(path.rename(run.staging / f"dropped{path.name}"))  # a kill leaves no half under its name


def _set_aside(run: Run) -> None:
    """Move a round that gave answers to `rounds/N`, and drop one that gave none.

    A call that was cut short is completed. The tables are copied, since they may be what the command was given.
    """
    aside = run.rounds / ".moving"
    if not (run.issued_file.exists() or run.finished or aside.exists()):
        return _drop_unfinished(run)
    aside.mkdir(parents=True, exist_ok=True)
    for table in run.tables:
        if table.exists():
            shutil.copy2(table, aside)
    for path in run.products:
        if path.exists():
            path.rename(aside / path.name)
    kept = aside.rename(run.rounds / str(run.round))
    say(f"The photos, labels or settings have changed. This is a new round, and the last is kept in {kept}.")


def _try_backbone(config: Config, before: Config) -> None:
    """One that cannot be loaded must not cost a finished round its place."""
    if isinstance(config.method, DiscoverSettings) and (config.model, config.method) != (before.model, before.method):
        from ..methods.discover.network import discovery_backbone

        discovery_backbone(config.model, config.method.finetune)


def _note_input(run: Run, fingerprint: str) -> None:
    with replacing(run.input_file) as scratch:
        scratch.write_text(fingerprint)


def _place_photos(run: Run) -> None:
    """Where the round already has them, the same files take their place, which mends any that is damaged."""
    if not run.photos.exists():
        (run.staging / "shards").rename(run.photos)
    for file in (run.staging / "shards").glob("*"):
        file.replace(run.photos / file.name)


def _fingerprint(shards: Shards) -> str:
    """Of the photos, their paths, labels, rejections and tree, wherever their bytes lie."""
    about = shards.manifest.model_dump_json(include={"classes", "counts", "paths", "taxonomy", "skipped"})
    if (rejections := Path(shards.location) / REJECTIONS).is_file():
        about += rejections.read_text()
    return hashlib.sha256(
        about.encode() + shards.index["label"].tobytes() + shards.index["digest"].tobytes()
    ).hexdigest()


def _has_input(run: Run, fresh: Shards) -> bool:
    """Release 1 marked a round with the hash of its whole manifest."""
    mark = run.input_file.read_bytes() if run.input_file.exists() else b""
    if mark == _fingerprint(fresh).encode():
        return True
    with suppress(TaxoscopeError):
        own = Shards(str(run.photos)) if run.photos.exists() else fresh
        marked = mark == hashlib.sha256(own.manifest.model_dump_json().encode()).hexdigest().encode()
        return marked and _fingerprint(own) == _fingerprint(fresh)
    return False


def _has_own_tars(run: Run) -> bool:
    """As a round of release 1 has. While they are sound, they stay."""
    with suppress(TaxoscopeError):
        if (shards := Shards(str(run.photos))).manifest.format != POOLED:
            shards.verify()
            return True
    return False


def _goes_on(fresh: Job, run: Run, wishes: Wishes) -> Config | None:
    """The settings with which the run's present round answers this command, if it does."""
    if not _has_input(run, fresh.shards):
        return None
    if not run.started:
        return wishes.config
    steps = fresh.config.train.steps
    if run.record()["format"] < 2 and not wishes.sets("train.steps"):  # release 1 trained unasked
        steps = FINETUNE_STEPS
    changed = fresh._replace(run=run, config=with_steps(fresh.config, steps)).changes()
    return None if changed else with_steps(wishes.config, steps)


def _open(wishes: Wishes, run: Run, ranks: int) -> Job:
    if (run.rounds / ".moving").exists():
        _set_aside(run)
    warn_of_unread_edits(run)
    name, tree, options = wishes.given.name, run.taxonomy_file, wishes.options
    read = tree.read_bytes() if wishes.tree and wishes.tree.resolve() == tree.resolve() and tree.exists() else None
    labelling = options.labels, options.taxonomy, options.label_level, options.label_key
    relabelled = any(option is not None for option in labelling)
    in_place = is_shards(name) and not (
        relabelled or wishes.passed_back or run.edits_file.exists() or run.moves_file.exists() or edited_in_place(run)
    )
    packed = None if in_place else _pack(wishes, run)
    shards = Shards(data := name if in_place else str(run.staging / "shards"))
    if shards.tars:
        shards.tars.check()
    labels = shards.index["label"][: shards.manifest.counts["train"]]
    _require_unlabelled(name, labels, wishes.config)
    if (labels == UNLABELLED).any():
        wishes.allow_for(len(np.unique(labels[labels != UNLABELLED])))
    fresh, fingerprint = prepare(wishes.config, data, run.staging / "check", ranks), _fingerprint(shards)
    with run.lock():
        if not (config := _goes_on(fresh, run, wishes)):
            if run.finished:
                _try_backbone(wishes.config, run.config())
            _note_input(run, _NO_INPUT)
            _set_aside(run)
        elif not run.given_file.exists():
            _note_input(run, fingerprint)  # before the photos that release 1's mark depends on may change
        wishes.store()
        note_origin(run, name)
        if packed:
            corrections, pool = packed
            corrections.store(run)  # in this order, a kill at any point loses nothing
            if not _has_own_tars(run):
                pool.commit()
                _place_photos(run)
            corrections.mark_read(run)
        if read is not None:
            note_read(run, tree, read)
        _note_input(run, fingerprint)
        if run.finished and run.issued_file.exists() and not run.assignments_file.exists():
            publish_copy(run, run.issued_file, run.assignments_file)
        if not run.finished:
            lighten_last_round(run)
    return prepare(config or wishes.config, name if in_place else str(run.photos), run.folder, ranks)


@contextmanager
def holding(run: Run) -> Iterator[None]:
    """One command at a time works in a run's folder, from packing to the report. A refused one leaves no trace."""
    run.refuse_foreign()
    if run.started and run.config().method.name != "discover":
        raise TaxoscopeError(f"{run.folder} holds a run of `train`. Give --run a new folder.")
    new = not run.folder.exists()
    run.folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another `discover` is working in {run.folder}. Wait for it, stop it, or give --run a new folder."
    with locked(run.round_lock, busy):
        try:
            yield
        finally:
            if not run.input_file.exists():
                run.round_lock.unlink()
                if new:
                    with suppress(OSError):
                        run.folder.rmdir()


def open_round(given: Given, run: Run, ranks: int) -> Job:
    """The job of the current round, or of a new one. Nothing is touched until the input has passed every check."""
    wishes = Wishes(given, run)
    wishes.announce()
    try:
        shutil.rmtree(run.staging, ignore_errors=True)
        run.staging.mkdir()
        return _open(wishes, run, ranks)
    finally:
        shutil.rmtree(run.staging, ignore_errors=True)


def share_round(group: "Group", opening: Callable[[], Job], name: str, run: Run) -> Job:
    """The first rank alone calls `opening`, which is `open_round`. The others get the same job, or its error."""
    opened: list[Job] = []

    def open_alone() -> tuple[bool, dict[str, Any]]:
        opened.append(job := opening())
        return job.shards.location == str(run.photos.resolve()), job.config.model_dump(mode="json")

    packed, settings = group.control.on_first(open_alone)
    if opened:
        return opened[0]
    refresh(run.folder)
    if run.shared.exists():
        refresh(run.shared)
    data = str(run.photos) if packed else name
    return prepare(validate(settings), data, run.staging / "check", group.ranks.count)._replace(run=run)
