"""Writing shards, one to a worker process at a time."""

import json
import multiprocessing
import os
import signal
import tarfile
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple

import numpy as np
import webdataset

from ..console import progress
from ..processes import cores, die_with
from .images import Unreadable, standardise
from .manifest import INDEX, UNLABELLED, StoredFile, digest
from .source import Item

_done: "Synchronized[int]"  # images finished by all workers


class Written(NamedTuple):
    file: StoredFile
    rows: np.ndarray
    longest_side: int
    unreadable: dict[str, str]


def _start_worker(parent: int, done: "Synchronized[int]") -> None:
    global _done
    _done = done
    die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _write_shard(
    path: Path, number: int, items: list[Item], classes: Mapping[str, int], max_side: int | None
) -> Written:
    rows, longest, unreadable = [], 0, {}
    with path.open("wb") as file, webdataset.TarWriter(file, encoder=False, mtime=0) as writer:
        for place, item in enumerate(items):
            with _done.get_lock():
                _done.value += 1
            try:
                content, suffix, side = standardise(item.read(), max_side)
            except (Unreadable, OSError) as error:
                unreadable[item.path] = getattr(error, "strerror", None) or str(error)
                continue
            key = f"{path.stem}-{place:04d}"
            label = UNLABELLED if item.label is None else classes[item.label]
            offset = writer.tarstream.offset + tarfile.BLOCKSIZE  # the image follows its one header block
            writer.write({"__key__": key, suffix: content})
            notes = json.dumps({"path": item.path, "label": item.label})
            writer.write({"__key__": key, "cls": str(label).encode(), "json": notes.encode()})
            rows.append((number, offset, len(content), label, digest(content)))
            longest = max(longest, side)
    return Written(StoredFile.of(path), np.array(rows, INDEX), longest, unreadable)


def write_shards(shards: Mapping[Path, list[Item]], classes: list[str], max_side: int | None) -> list[Written]:
    context = multiprocessing.get_context("fork")  # "spawn" would run a caller's unguarded script again
    done = context.Value("q", 0)
    numbers = {name: number for number, name in enumerate(classes)}
    pool = ProcessPoolExecutor(min(cores(), len(shards)), context, _start_worker, (os.getpid(), done))
    try:
        jobs = [
            pool.submit(_write_shard, path, number, items, numbers, max_side)
            for number, (path, items) in enumerate(shards.items())
        ]
        with progress("Packing", sum(map(len, shards.values()))) as show:
            pending = set(jobs)
            while pending:
                finished, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
                for job in finished:
                    job.result()
                show(done.value, "")
        return [job.result() for job in jobs]
    finally:
        pool.shutdown(cancel_futures=True)
