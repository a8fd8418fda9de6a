"""The store against a dictionary: its format, damage, eviction, and folders that cannot be written."""

import errno
import os
import random
import shutil
import struct
import tempfile
import time
import zlib
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from taxoscope import TaxoscopeError, cache
from taxoscope.cache import Store, cached
from taxoscope.storage import cache_folder


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TAXOSCOPE_CACHE", str(root := tmp_path / "my [cache]"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return root


def entries(seed, count=3, size=1000):
    rng = random.Random(seed)
    return {rng.getrandbits(64): rng.randbytes(size) for _ in range(count)}


def write(content, kind="kind"):
    with closing(Store(kind).refresh()) as store:
        store.put(content)


def read(keys, kind="kind"):
    with closing(Store(kind).refresh()) as store:
        return store.get(keys)


def limit_to(segments, monkeypatch):
    """Allow so many segments of the usual `entries`."""
    monkeypatch.setenv("TAXOSCOPE_CACHE_GB", str((segments + 0.5) * 3080 / 2**30))


def test_a_segment_has_the_documented_format(root):
    write({2**64 - 1: b"last", 5: b"", 2**32 + 7: b"ab"})
    (file,) = root.glob("store/kind/*")
    rows = [(5, 80, 0, 5), (2**32 + 7, 80, 2, zlib.crc32(b"ab", 7)), (2**64 - 1, 82, 4, zlib.crc32(b"last", 2**32 - 1))]
    assert file.read_bytes() == struct.pack("<Q", 3) + b"".join(struct.pack("<QQII", *row) for row in rows) + b"ablast"


def test_two_stores_agree_with_a_dictionary_and_keep_few_files(root):
    rng, stores, truth = random.Random(0), [Store("kind"), Store("kind")], {}
    for seed in range(60):
        with closing(rng.choice(stores).refresh()) as store:
            store.put(new := entries(seed, rng.randrange(1, 30), rng.randrange(20)))
            truth |= new
            keys = [*rng.choices(list(truth), k=40), 1, 2**64 - 1]
            assert store.get(keys) == {key: truth[key] for key in keys if key in truth}
        assert sum(file.read_bytes()[1] == 0 for file in root.glob("store/kind/*")) <= cache.MOST_SMALL
    assert read(truth) == truth and read(truth, "other") == {}


@pytest.mark.parametrize("opened_before", [False, True])
def test_no_damage_to_a_file_gives_a_wrong_entry(root, opened_before):
    write(truth := entries(0, size=5))
    (file,) = root.glob("store/kind/*")
    sound = file.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :] for at in range(len(sound)) for bit in (1, 128)]
    for content in [*flipped, *(sound[:size] for size in range(len(sound))), bytes(len(sound))]:
        file.write_bytes(sound if opened_before else content)
        store = Store("kind").refresh()
        file.write_bytes(content)
        assert store.get(truth).items() <= truth.items()


def test_a_damaged_entry_is_made_again_only_once(root):
    made = []
    cached("kind", 1, lambda: b"entry")
    (file,) = root.glob("store/kind/*")
    file.write_bytes(file.read_bytes().replace(b"entry", b"empty"))
    assert [cached("kind", 1, lambda: made.append(1) or b"entry") for _ in range(2)] == [b"entry"] * 2
    assert made == [1] and not file.exists()


def test_the_least_recently_used_files_of_any_kind_make_room(monkeypatch):
    limit_to(3, monkeypatch)
    for seed in range(3):
        write(entries(seed), f"kind{seed}")
    read(entries(0), "kind0")
    write(entries(3), "kind3")
    assert [seed for seed in range(4) if read(entries(seed), f"kind{seed}")] == [0, 2, 3]


def test_what_a_running_job_uses_stays_beyond_the_limit_until_it_ends(root, monkeypatch):
    write(entries(0))
    limit_to(0, monkeypatch)
    (job := Store("kind").refresh()).locate(entries(0))
    for seed in (1, 2):
        job.put(entries(seed))
        job.flush()
    write(entries(3), "other")
    assert job.get(needed := entries(0) | entries(1) | entries(2)) == needed
    del job
    write(entries(4), "other")
    assert len(list(root.glob("store/*/*"))) == 1


@pytest.mark.parametrize("alive", [False, True])
def test_a_lease_expires_unless_its_job_goes_on(monkeypatch, alive):
    limit_to(0, monkeypatch)
    now = time.time()
    monkeypatch.setattr(cache, "time", SimpleNamespace(time=lambda: now, monotonic=lambda: now))
    (job := Store("kind")).put(entries(0))
    job.flush()
    for _ in range(3):
        now += cache.LEASE_SECONDS / 2
        if alive:
            job.get([])
    write(entries(1), "other")
    assert read(entries(0)) == (entries(0) if alive else {})


def test_eviction_removes_abandoned_writes_and_nothing_of_anyone_else(root, monkeypatch):
    limit_to(0, monkeypatch)
    (folder := root / "store/kind").mkdir(parents=True)
    others = [root / "photo.jpg", root / f"{'0' * 32}.segment", folder / "notes.txt", folder / "mine.segment"]
    abandoned, in_progress = (folder / f".{digit * 32}.segment.12345678.partial" for digit in "01")
    for file in (*others, abandoned):
        file.write_text("content")
        os.utime(file, (1, 1))
    in_progress.write_text("content")
    write(entries(0))
    assert all(map(Path.exists, [*others, in_progress])) and not abandoned.exists()


def test_a_store_outlives_its_folder(root):
    (store := Store("kind")).put(entries(0))
    store.flush()
    shutil.rmtree(root)
    assert store.get(entries(0)) == {}
    assert store.put(entries(0)) and store.flush() and read(entries(0)) == entries(0)
    assert root.stat().st_mode & 0o777 == 0o700


def test_a_read_only_cache_serves_what_it_has(root, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    cached("kind", 1, lambda: b"old")
    for name in ("os.utime", "os.unlink", "os.mkdir", "pathlib.Path.write_bytes"):
        monkeypatch.setattr(name, refuse)
    monkeypatch.setattr(os, "access", lambda *_: False)
    found = [cached(kind, key, lambda: b"new") for kind, key in (("kind", 1), ("kind", 2), ("other", 1))]
    assert found == [b"old", b"new", b"new"]
    assert (cache_folder(lasting=True), cache_folder()) == (root, tmp_path / f"taxoscope-{os.getuid()}")


def test_the_temporary_folder_replaces_one_that_cannot_be_created(root, tmp_path):
    root.write_text("This file is in the way.")
    assert [cached("kind", 1, lambda entry=entry: entry) for entry in (b"first", b"second")] == [b"first"] * 2
    assert cache_folder(lasting=True) == tmp_path / f"taxoscope-{os.getuid()}"


def test_the_last_gigabyte_of_a_disk_is_left_free(root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**30 + 2000))
    for size in (1000, 100):
        write(entries(size, size=size))
    assert read(entries(1000)) == {} and read(entries(100, size=100)) == entries(100, size=100)


@pytest.mark.parametrize("limit", ["5 GB", "nan", "inf"])
def test_a_limit_must_be_a_number(monkeypatch, limit):
    monkeypatch.setenv("TAXOSCOPE_CACHE_GB", limit)
    with pytest.raises(TaxoscopeError, match="TAXOSCOPE_CACHE_GB is not a number"):
        Store("kind")
