"""Writing shards, one to a worker process at a time."""

import json
import multiprocessing
import os
import signal
import tarfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple

import numpy as np
from webdataset import TarWriter

from ...console import progress
from ...errors import Failed
from ...processes import cores, die_with
from ..ids import UNLABELLED, Ids
from ..sources.images import Unreadable, standardise
from ..sources.source import Source
from .manifest import INDEX, StoredFile, digest


class Written(NamedTuple):
    files: list[StoredFile]
    rows: np.ndarray  # of the index
    sides: list[int]  # each row's longer one
    unreadable: dict[int, str]  # by the image's number in the source


class _Task(NamedTuple):
    source: Source
    classes: list[str]
    max_side: int | None
    done: "Synchronized[int]"  # images finished by all workers


_task: _Task


def _start_worker(parent: int, task: _Task) -> None:
    global _task
    _task = task
    die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _write_shard(path: Path, number: int, images: Ids) -> Written:
    source, classes, max_side, done = _task
    rows, sides, unreadable = [], [], {}
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for place, image in enumerate(images.tolist()):
            with done.get_lock():
                done.value += 1
            item, label = source.item(image), int(source.labels[image])
            try:
                content, suffix, side = standardise(item.read, max_side)
            except Unreadable as error:
                unreadable[image] = str(error)
                continue
            key = f"{path.stem}-{place:04d}"
            offset = writer.tarstream.offset + tarfile.BLOCKSIZE  # the image follows its one header block
            writer.write({"__key__": key, suffix: content})
            notes = json.dumps({"path": item.path, "label": None if label == UNLABELLED else classes[label]})
            writer.write({"__key__": key, "cls": str(label).encode(), "json": notes.encode()})
            rows.append((number, offset, len(content), label, digest(content)))
            sides.append(side)
    return Written([StoredFile.of(path)], np.array(rows, INDEX), sides, unreadable)


def cut_up(images: Ids) -> list[Ids]:
    """Into shards of 100 to 1,000."""
    size = min(1000, max(100, -(-len(images) // 16)))
    return [images[start : start + size] for start in range(0, len(images), size)]


def write_shards(source: Source, shards: Mapping[Path, Ids], classes: list[str], max_side: int | None) -> Written:
    context = multiprocessing.get_context("fork")  # "spawn" would run a caller's unguarded script again
    task = _Task(source, classes, max_side, context.Value("q", 0))
    source.item(0)  # writes out what is buffered, or every worker would
    pool = ProcessPoolExecutor(min(cores(), len(shards)), context, _start_worker, (os.getpid(), task))
    try:
        jobs = [pool.submit(_write_shard, path, number, images) for number, (path, images) in enumerate(shards.items())]
        with progress("Packing", sum(map(len, shards.values()))) as show:
            for job in jobs:
                while wait([job], timeout=0.2).not_done:
                    show(task.done.value, "")
                job.result()
    except BrokenProcessPool:
        raise Failed(
            "A packing process was killed, as happens when memory runs out. Nothing was stored. Run the same command "
            "again, with more memory if it recurs."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    parts = [job.result() for job in jobs]
    return Written(
        [part.files[0] for part in parts],
        np.concatenate([part.rows for part in parts]),
        [side for part in parts for side in part.sides],
        {image: reason for part in parts for image, reason in part.unreadable.items()},
    )
