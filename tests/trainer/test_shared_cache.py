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
store, inspect = TrunkCache._store, faults.inspect_image
TrunkCache._store = lambda self, ids, *rest: note("embedded", self._digests[ids]) or store(self, ids, *rest)
faults.inspect_image = lambda stored: note("inspected", [digest(stored)]) or inspect(stored)
note("inspected", [])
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


def test_opening_reads_each_file_once_and_passes_over_the_images_only_a_few_times(monkeypatch):
    passes, opened, load = [], [], np.load
    for name in ("isin", "unique", "sort"):
        work = getattr(np, name)
        monkeypatch.setattr(np, name, lambda *given, work=work, **more: passes.append(1) or work(*given, **more))
    monkeypatch.setattr(np, "load", lambda path, **more: opened.append(path) or load(path, **more))
    cache.measure(20 * 1024)
    assert len(opened) == len(set(opened)) == 80 + 20 and len(passes) < 10
