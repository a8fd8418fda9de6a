"""Real rounds of `discover` around a stand-in for its model, which is fast enough for hundreds of them."""

import csv
import hashlib
import uuid

from helpers import table

from taxoscope.data.sources.tables import write_table
from taxoscope.discovery.given import Given
from taxoscope.discovery.rounds import holding, open_round
from taxoscope.inference.predictions import COLUMNS
from taxoscope.records.publishing import publish_copy
from taxoscope.records.run import Run


def guess(digest, known, salt):
    """A wrong but self-consistent answer, which differs from round to round as a model's does."""
    number = int.from_bytes(hashlib.sha256(f"{digest} {salt}".encode()).digest()[:4])
    category = [*known, "novel-001"][number % (len(known) + 1)]
    confidence = 0.3 + number % 6999 / 10_000
    return [
        category,
        str(category not in known).lower(),
        f"{confidence:.4f}",
        "root",
        category * (confidence > 0.5) or "root",
    ]


def discover(folder, run, **options):
    """Returns the label that each path is trained with."""
    run = Run(run)
    with holding(run):
        job = open_round(Given(str(folder), **options), run, 1)
        known, paths, index = job.shards.manifest.classes, list(job.shards.paths()), job.shards.index
        labels = {path: [*known, None][label] for path, label in zip(paths, index["label"], strict=True)}
        if not run.finished:
            record = {
                "id": uuid.uuid4().hex,
                "launches": [{"time": 0}],
                "data": ".photos",
                "data_hash": "",
                "model": {},
            }
            run.describe(job.config, record | {"estimate": None, "tree": None, "split": job.split.record()})
            run.model_file.write_text(job.split.hash)
            rows = [
                [path, label, "false", "1.0", "root", label] if label else [path, *guess(digest, known, job.split.hash)]
                for (path, label), digest in zip(labels.items(), index["digest"], strict=True)
            ]
            write_table(run.issued_file, COLUMNS, sorted(rows))
            publish_copy(run, run.issued_file, run.assignments_file)
            run.results_file.write_text("{}")
    return labels


def edit(source, changes, out=None, saved=str):
    """Type `changes` into a table. `saved` is what a spreadsheet does to a cell."""
    rows = table(source)
    assert changes.keys() <= {row["path"] for row in rows}
    with (out or source).open("w", newline="", encoding="utf-8-sig") as file:
        cells = [(row | {"category": changes.get(row["path"], row["category"])}).values() for row in rows]
        csv.writer(file).writerows([rows[0], *(map(saved, row) for row in cells)])
    return out or source
