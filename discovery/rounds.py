"""Opening a round of `discover`: from the photos and the corrections to its shards, or to the round that has them."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..console import say
from ..data.shards import Shards
from ..data.shards.opening import is_shards, open_source
from ..data.shards.pack import write_folder
from ..data.shards.pool import Pool
from ..data.sources.images import stored_side
from ..data.sources.labels import ANY_COLUMNS, read_labels
from ..data.sources.patterns import shown
from ..data.sources.source import Source
from ..data.sources.summary import announce_classes
from ..data.sources.tables import write_table
from ..data.taxonomy import Taxonomy
from ..errors import TaxoscopeError
from ..methods.settings import DiscoverSettings
from ..records.config import Config, validate
from ..records.migrations.rounds import issued_file, true_contents, upgraded_findings
from ..records.round_files import Inputs, save_arrays, stored_arrays
from ..records.rounds import OWNED, DiscoveryRun
from ..storage import locked, refresh, replacing
from ..trainer.job import Job, prepare
from .annotations.corrections import Corrections
from .annotations.events import Event
from .annotations.round import has_answers, read_inputs
from .annotations.tables import publish_answers
from .options import Arguments, ResolvedOptions
from .originals import note_origin
from .planning import Plan
from .scanning import LABEL_COLUMNS, Scan, label_by_table, labels_of, refuse_sorting, scan_shards, scanning
from .sharing import lighten_last_round, sweep_shared

if TYPE_CHECKING:
    from ..trainer.ranks.group import Group


def _drop_unfinished(run: DiscoveryRun) -> None:
    for path in run.products:
        if path.is_file() and path not in (run.report_file, run.skipped_file):
            path.unlink()
    for path in (*run.checkpoints.glob("*"), run.photos):
        if path.is_dir() and re.fullmatch(r"\.photos|\.?(damaged-)?step-\d+(\.partial|-[0-9a-f]{6})?", path.name):
            shutil.rmtree(path.rename(run.staging / f"dropped{path.name}"))  # A kill leaves no half under its name.


def _archive(run: DiscoveryRun) -> None:
    """Move a round that gave answers to `rounds/N`, and drop one that gave none.

    A call that was cut short is completed. The tables are copied, since they may be what the command was given.
    """
    aside = run.rounds / ".moving"
    if not (has_answers(run) or run.finished or aside.exists()):
        return _drop_unfinished(run)
    aside.mkdir(parents=True, exist_ok=True)
    for table in filter(Path.exists, run.tables):
        shutil.copy2(table, aside)
    for path in filter(Path.exists, (*run.products, issued_file(run))):
        path.rename(aside / path.name)
    noted = DiscoveryRun(aside).inputs_file
    kept = aside.rename(run.rounds / str(max(run.round, Inputs.load(noted).round if noted.exists() else 1)))
    say(f"The photos, labels or settings have changed. This is a new round, and the last is kept in {kept}.")


def _try_backbone(config: Config, before: Config) -> None:
    """A backbone that cannot be loaded must not cost a finished round its place."""
    if isinstance(config.method, DiscoverSettings) and (config.model, config.method) != (before.model, before.method):
        from ..methods.discover.network import discovery_backbone

        discovery_backbone(config.model, config.method.finetune)


def _identify(corrections: Corrections, scan: Scan, read: Callable[[int], bytes]) -> None:
    """Find the contents of photos that an old round knew only by their shrunken copies."""
    if corrections.has_answers:
        known = corrections.current.round.images
        photos = {key: partial(read, image) for image, key in enumerate(scan.contents) if key not in known}
        if same := true_contents([*known, *corrections.said.labels], photos):
            corrections.add(Event(origin="files", same=same))


def _own_labels(
    source: Source, scan: Scan, options: ResolvedOptions, run: DiscoveryRun, corrections: Corrections
) -> list[list[str]] | None:
    """Label `source` by the user's own table, if there is one. Return the rows of the run's copy of it."""
    if not (options.table or (options.keeps_table and run.labels_file.exists())):
        return None
    current = corrections.current if corrections.has_answers else None
    earlier = Scan(scan.root, current.paths, current.round.inputs.contents, None) if current else None
    rows = label_by_table(source, scan, options.table, options.columns, run.labels_file, earlier)
    if earlier and options.keeps_table:
        refuse_sorting(scan, source, earlier, options.table or run.labels_file)
    return rows


def _pack(plan: Plan, pool: Pool, options: ResolvedOptions, run: DiscoveryRun) -> Shards:
    """Write the round's shards into the run's staging folder. Only photos that no round has packed are decoded."""
    source, said = pool.source, plan.said
    last = next((past for past in run.newest_first() if past.started), None)

    def relabel(labels: dict[int, str]) -> None:
        for image, id in labels.items():
            source.labels[image] = source.number(said.name(id))

    relabel(dict(enumerate(plan.labels)))
    say(f"Found {len(source):,} photos in {shown(options.given.name)}.{source.note()}")
    announce_classes(source, last.record()["split"]["known"] if last else ())
    source.held_out[source.labels < 0] = False  # Only labelled images can be scored.
    plan.require_unlabelled(source.held_out)
    relabel(plan.anchors)
    with suppress(TaxoscopeError):
        source.levels = {**source.levels, **(last.shards().manifest.levels if last else {})}
    (folder := run.staging / "shards").mkdir()
    tree, side = plan.tree(options, run, source.edges), stored_side(options.config.model.image_size)
    write_folder(folder, source, None, tree, side, options.options.skip_bad, run.skipped_file, pool)
    return Shards(str(folder))


def _task(shards: Shards, inputs: Inputs, same: dict[str, str]) -> object:
    """Return all that a round is given, wherever its photos' bytes lie and in whatever order."""
    names, manifest = [*shards.manifest.classes, ""], shards.manifest
    images = [
        (path, same.get(key, key), names[label], image in inputs.anchors, image < manifest.counts["train"])
        for image, (path, key, label) in enumerate(
            zip(shards.paths(), inputs.contents, shards.index["label"], strict=True)
        )
    ]
    return sorted(images), manifest.taxonomy, manifest.skipped, inputs.candidates


def _is_round(past: DiscoveryRun, fresh: "_Fresh", corrections: Corrections) -> bool:
    """Return whether a round that has begun has the photos, labels and settings of a `fresh` one, and is sound."""
    if not past.started or fresh.job._replace(run=past).changes():
        return False
    with suppress(TaxoscopeError, FileNotFoundError):
        shards = past.shards() if past.photos.exists() else fresh.job.shards
        if past.photos.exists():
            shards.verify()
        elif past.record()["split"]["hash"] != fresh.job.split.hash:
            return False
        return _task(shards, read_inputs(past), corrections.said.same) == _task(fresh.job.shards, fresh.inputs, {})
    return False


class _Fresh(NamedTuple):
    """The round that a command asks for, before anything in the run has changed."""

    job: Job
    inputs: Inputs
    pool: Pool | None  # None if its shards are read where they lie
    table: list[list[str]] | None  # the run's copy of the user's own labels


def _plan(
    options: ResolvedOptions, run: DiscoveryRun, corrections: Corrections, ranks: int, stack: ExitStack
) -> _Fresh:
    name, kept, pool, table = options.given.name, options.options, None, None
    changing = kept.labels, kept.taxonomy, kept.label_level, kept.label_key, options.candidates.tree
    if is_shards(name) and all(option is None for option in changing):
        if tars := (shards := Shards(name)).tars:
            tars.check()
        _identify(corrections, scan := scan_shards(shards), lambda image: shards.read(np.array([image]))[0])
    else:
        pool, scan = stack.enter_context(scanning(name, run, kept, run.staging))
        source = pool.source
        _identify(corrections, scan, lambda image: source.item(image).read())
        table = _own_labels(source, scan, options, run, corrections)
        scan = scan._replace(labels=labels_of(source))
    corrections.take_files(scan)
    corrections.take_tables(options.passed_back)
    plan = Plan(scan, corrections, name, options.config)
    if pool is None and (corrections.said.done or plan.anchors):
        pool, _ = stack.enter_context(scanning(name, run, kept, run.staging))
    if pool:
        shards = _pack(plan, pool, options, run)
    else:
        plan.require_unlabelled(np.arange(len(scan.paths)) >= shards.manifest.counts["train"])
    labels = shards.index["label"][: shards.manifest.counts["train"]]
    if (labels < 0).any():
        options.allow_for(len(np.unique(labels[labels >= 0])))
    job = prepare(options.config, shards.location if pool else name, run.staging / "check", ranks)
    images = pool.packed if pool else range(len(scan.paths))
    return _Fresh(job, plan.inputs(images, shards, options.candidates.parents), pool, table)


def _begin(run: DiscoveryRun, fresh: _Fresh, corrections: Corrections) -> None:
    """After an undo, an earlier round may have had this very task. Its clustering then gives the same answers again."""
    base = corrections.current.round if corrections.has_answers else None
    findings = run.staging / run.findings_file.name
    if base and base.run is not run and base.paths == fresh.inputs.paths and _is_round(base.run, fresh, corrections):
        with stored_arrays(base.run.findings_file) as stored:
            save_arrays(findings, upgraded_findings(stored, base.run))
    _archive(run)
    fresh.inputs.save(run.inputs_file)
    if fresh.pool:
        fresh.pool.commit()
        (run.staging / "shards").rename(run.photos)
    if findings.exists():
        findings.rename(run.findings_file)
    lighten_last_round(run)


def _open(options: ResolvedOptions, run: DiscoveryRun, ranks: int, stack: ExitStack) -> Job:
    if (run.rounds / ".moving").exists():
        _archive(run)
    fresh = _plan(options, run, corrections := Corrections(run), ranks, stack)
    undone = has_answers(run) and ((base := corrections.current.round).run is not run or base.heirs is not None)
    resumes = not undone and _is_round(run, fresh, corrections)
    with run.lock():
        if run.finished and not resumes:
            _try_backbone(options.config, run.config())
        # In this order, a kill at any point loses nothing.
        with replacing(run.mark_file) as scratch:
            scratch.write_text(OWNED)
        corrections.save()
        options.store()
        note_origin(run, options.given.name)
        if fresh.table is None:
            run.labels_file.unlink(missing_ok=True)
        else:
            write_table(run.labels_file, LABEL_COLUMNS, fresh.table)
        if not resumes:
            _begin(run, fresh, corrections)
        elif not run.finished:
            read_inputs(run).save(run.inputs_file)
        elif corrections.has_answers:
            publish_answers(run, corrections.current)
        sweep_shared(run)
    return prepare(options.config, str(run.photos) if run.photos.exists() else options.given.name, run.folder, ranks)


def is_report_stale(run: DiscoveryRun) -> bool:
    """Return whether a finished round has had corrections, such as rejections, that need no round of their own."""
    files = run.log_file, run.report_file
    return run.finished and all(map(Path.exists, files)) and files[0].stat().st_mtime > files[1].stat().st_mtime


@contextmanager
def run_lock(run: DiscoveryRun) -> Iterator[None]:
    """One command at a time works in a run's folder, from packing to the report. A refused one leaves no trace."""
    run.refuse_foreign()
    if run.started and not run.is_discovery:
        raise TaxoscopeError(f"{run.folder} holds a run of `train`. Give --run a new folder.")
    new = not run.folder.exists()
    run.folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another `discover` is working in {run.folder}. Wait for it, stop it, or give --run a new folder."
    with locked(run.round_lock, busy):
        try:
            yield
        finally:
            if not run.mark_file.exists():
                run.round_lock.unlink()
                if new:
                    with suppress(OSError):
                        run.folder.rmdir()


def open_round(arguments: Arguments, run: DiscoveryRun, ranks: int) -> Job:
    """Return the job of the present round, or of a new one. Nothing changes until the input has passed every check."""
    options = ResolvedOptions(arguments, run)
    options.announce()
    if options.candidates.parents:
        from .suggestions.encoder import locate

        assert isinstance(options.config.method, DiscoverSettings)
        locate(options.config.method.text_model)
    try:
        shutil.rmtree(run.staging, ignore_errors=True)
        run.staging.mkdir()
        with ExitStack() as stack:
            return _open(options, run, ranks, stack)
    finally:
        shutil.rmtree(run.staging, ignore_errors=True)


def preview(arguments: Arguments, run: DiscoveryRun) -> None:
    """Say what a round would read, by the folders and the user's own table. No photo is opened."""
    run.refuse_foreign()
    (options := ResolvedOptions(arguments, run)).announce()
    kept, name = options.options, arguments.name
    with open_source(name, None, "discover", kept.label_level, kept.label_key, kept.keep_classes) as source:
        if options.table or (options.keeps_table and run.labels_file.exists()):
            read_labels(
                source, options.table or run.labels_file, Path(name), options.columns if options.table else ANY_COLUMNS
            )
        announce_classes(source)
        if options.tree:
            Taxonomy.named(str(options.tree))
        if run.edits_file.exists():
            say(f"The corrections in {run.edits_file} come on top of these labels.")
        source.held_out[source.labels < 0] = False
        say(source.preview(np.ones(len(source), bool)))


def share_round(group: "Group", opening: Callable[[], Job], name: str, run: DiscoveryRun) -> Job:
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
