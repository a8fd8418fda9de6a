"""Real rounds of `discover` around a stand-in for its model, which is fast enough for hundreds of them."""

import csv
import hashlib
import itertools
import json
import os
import traceback
import uuid

import numpy as np
from helpers import picture, table

from taxoscope.discovery.annotations.corrections import Corrections
from taxoscope.discovery.annotations.events import Event, append_events
from taxoscope.discovery.annotations.tables import publish_answers
from taxoscope.discovery.options import Arguments
from taxoscope.discovery.rounds import open_round, run_lock
from taxoscope.inference.naming import novel_names
from taxoscope.records.round_files import Inputs, ModelAnswers, save_arrays
from taxoscope.records.rounds import DiscoveryRun


def answer(job, run):
    """Store wrong but self-consistent answers, which differ from round to round as a model's do."""
    inputs, known, count = Inputs.load(run.inputs_file), list(job.split.pools.known), len(job.shards.index)
    if not run.findings_file.exists():
        random = np.random.default_rng(int(hashlib.sha256(job.split.hash.encode()).hexdigest(), 16))
        findings = {"ids": np.arange(count), "counted": np.arange(count), "memory.rows": random.normal(size=(count, 4))}
        findings |= {"names": novel_names(2, known, inputs.used_names), "estimate": "null"}
        save_arrays(run.findings_file, findings | {"targets": random.dirichlet([0.5] * (len(known) + 2), count)})
    with np.load(run.findings_file) as findings:
        names, chances = [*known, *findings["names"].tolist()], findings["targets"]
    given = job.shards.manifest.taxonomy or [("root", name) for name in known]
    edges = [*given, *((given[0][0] if given else "root", name) for name in names[len(known) :])]
    ids, ranked, nothing = [inputs.ids.get(name, name) for name in names], (-chances).argsort(), np.zeros(count, int)
    ModelAnswers(
        *map(np.array, (ids, names, [np.nan] * len(names), edges)),
        (job.shards.index["label"] >= 0) & (job.split.pools.labels < 0),
        ranked[:, 0],
        chances.max(axis=1).clip(max=0.99),
        *(nothing, nothing, np.full(count, ""), nothing - 1),
        *(ranked, np.take_along_axis(chances, ranked, axis=1), np.zeros((0, 3)), np.array(True)),
    ).save(run.answers_file)
    append_events(run.log_file, [Event(origin="round", round=inputs.round, categories=ids)])
    (corrections := Corrections(run)).take_tables()
    corrections.save()
    publish_answers(run, corrections.current)


def discover(folder, run, **options):
    """Return the label that a person has given each path, or None."""
    run = DiscoveryRun(run)
    with run_lock(run):
        job = open_round(Arguments(str(folder), **options), run, 1)
        if not run.finished:
            estimate = {"classes": 3, "range": [3, 4], "curve": [], "used": job.config.classes == "auto"}
            record = {
                "id": uuid.uuid4().hex,
                "launches": [{"time": 0}],
                "data": ".photos",
                "data_hash": "",
                "model": {},
            }
            run.describe(job.config, record | {"estimate": estimate, "tree": None, "split": job.split.record()})
            run.model_file.write_text(job.split.hash)
            answer(job, run)
            run.results_file.write_text(json.dumps({}))
    names, anchors = [*job.shards.manifest.classes, None], Inputs.load(run.inputs_file).anchors
    labels = [None if image in anchors else names[label] for image, label in enumerate(job.shards.index["label"])]
    return dict(zip(job.shards.paths(), labels, strict=True))


def edit(source, changes, out=None, saved=str):
    """Type `changes` into a table. `saved` is what a spreadsheet does to a cell."""
    rows = table(source)
    assert changes.keys() <= {row["path"] for row in rows}
    with (out or source).open("w", newline="", encoding="utf-8-sig") as file:
        cells = [(row | {"category": changes.get(row["path"], row["category"])}).values() for row in rows]
        csv.writer(file).writerows([rows[0], *(map(saved, row) for row in cells)])
    return out or source


def make_photos(root, classes=("heron", "egret")):
    """Every camera has an IMG0.jpg."""
    seeds = itertools.count()
    for folder in (*classes, "unlabelled/north", "unlabelled/south"):
        for number in range(3):
            picture(root / folder / f"IMG{number}.jpg", next(seeds))
    return root


def killed_at(moment, work):
    """Run `work` in a child that dies just before its so-manyth renaming or removal. Returns whether it died."""
    if not (child := os.fork()):
        calls = itertools.count()

        def fatal(call):
            return lambda *arguments, **options: os._exit(9) if next(calls) == moment else call(*arguments, **options)

        os.rename, os.replace, os.unlink = fatal(os.rename), fatal(os.replace), fatal(os.unlink)
        try:
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9
