"""What each of two nodes embeds and inspects, with one cache between them and with one each."""

import numpy as np
import pytest
from forked import forked
from helpers import small_discovery, table, unsorted_photos

from benchmarks import cache

NODE = """
import numpy as np
from taxoscope.data import faults
from taxoscope.data.shards.manifest import digest
from taxoscope.trainer.trunk_cache import TrunkCache
os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", TAXOSCOPE_CACHE=f"{folder}/cache{{RANK * {apart}}}")
def note(work, digests):
    with open(f"{folder}/{{work}}{{RANK}}", "a") as file:
        file.write("".join(f"{{number}}\\n" for number in digests))
compute, inspect = TrunkCache._compute, faults.inspect_image
TrunkCache._compute = lambda self, ids, view: note("embedded", self._digests[ids]) or compute(self, ids, view)
faults.inspect_image = lambda stored: note("inspected", [digest(stored)]) or inspect(stored)
note("inspected", [])
"""
UNWRITABLE = """
import pathlib, taxoscope.cache
def refuse(*_):
    raise OSError("This file cannot be written.")
touch, taxoscope.cache.replacing = pathlib.Path.touch, refuse
if {read_only}:
    pathlib.Path.touch = lambda path, *rest, **more: refuse() if "cache0" in path.parts else touch(path, *rest, **more)
"""


@pytest.mark.parametrize("apart", [False, True])
def test_an_image_is_embedded_once_for_each_cache_and_inspected_once(vit_folder, tmp_path, apart):
    count = len(unsorted_photos(tmp_path / "photos", labelled=4, unlabelled=6))
    settings = [f"{key}={value}" for key, value in small_discovery(vit_folder).items()]
    prelude = NODE.format(folder=tmp_path, apart=apart)
    forked("discover", tmp_path / "photos", "--run", tmp_path / "run", *settings, count=2, prelude=prelude)
    embedded, inspected = (
        [sorted((tmp_path / f"{work}{rank}").read_text().split()) for rank in (0, 1)]
        for work in ("embedded", "inspected")
    )
    everything = sorted({*embedded[0], *embedded[1]})
    assert len(everything) == len(table(tmp_path / "run/assignments.csv")) == count
    if apart:
        assert embedded == [everything] * 2 and inspected == [everything, []]
    else:
        assert sorted(embedded[0] + embedded[1]) == everything and all(embedded) and inspected == embedded
    assert not list(tmp_path.glob("cache*/**/.rank-*"))


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_ranks_that_cannot_write_their_cache_embed_each_image_once_each(vit_folder, tmp_path, fault):
    count = len(unsorted_photos(tmp_path / "photos", labelled=4, unlabelled=6))
    settings = [f"{key}={value}" for key, value in small_discovery(vit_folder).items()]
    prelude = NODE.format(folder=tmp_path, apart=False) + UNWRITABLE.format(read_only=fault == "read-only")
    done = forked("discover", tmp_path / "photos", "--run", tmp_path / "run", *settings, count=2, prelude=prelude)
    for rank in (0, 1):
        embedded = (tmp_path / f"embedded{rank}").read_text().split()
        assert len(embedded) == len(set(embedded)) == count
    assert "is full or read-only" in done.stderr and not list(tmp_path.glob("cache0/store/*/*"))


def test_opening_reads_the_table_of_each_file_once(monkeypatch):
    opened, fromfile = [], np.fromfile
    monkeypatch.setattr(np, "fromfile", lambda file, *more: opened.append(file.name) or fromfile(file, *more))
    cache.measure(20 * cache.SEGMENT)
    assert len(opened) == len(set(opened)) == 2 * 20
