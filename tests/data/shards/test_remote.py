import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from foreign import serving_s3
from forked import FORKS, forked
from helpers import losses, train_arguments, wait_until
from served import PIECE, serving

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards import Shards
from taxoscope.data.sources import download
from taxoscope.urls import without_secrets

EVERYTHING = np.arange(1797)
FIRST = "train-000000.tar"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PAUSES", (0.01,) * 4)
    return tmp_path / "cache"


@pytest.fixture
def server(digits):
    with serving(digits) as served:
        yield served


def test_each_shard_is_fetched_once_however_many_read_it(server, digits):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: Shards(server.url).read(EVERYTHING), range(4)))
    assert results == [Shards(str(digits)).read(EVERYTHING)] * 4
    assert {count for name, count in server.asked.items() if name.endswith(".tar")} == {1}


def test_passing_faults_are_retried(server, digits):
    server.faults = {"manifest.json": ["busy"], "train-000000.tar": ["busy", "cut", "wrong"]}
    assert Shards(server.url).read(EVERYTHING[:50]) == Shards(str(digits)).read(EVERYTHING[:50])
    assert server.asked["train-000000.tar"] == 4


@pytest.mark.parametrize(
    ("faults", "message", "status"), [(["wrong"] * 9, "does not match its checksum", 2), (["busy"] * 9, "HTTP 503", 1)]
)
def test_lasting_faults_name_the_shard_and_not_the_password(server, cache, faults, message, status):
    server.faults = {"train-000000.tar": faults}
    with pytest.raises(TaxoscopeError, match=f"train-000000.tar.*{message}") as caught:
        Shards(server.url).read(EVERYTHING[:1])
    assert caught.value.status == status and "secret" not in str(caught.value)
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("faults", "pieces"),
    [
        (["cut", "busy", "cut"], [0, 1, 1, 2]),
        (["cut", "ignores range"], [0, 1]),
        (["cut", "refuses range"], [0, 1, 0]),
        (["cut", "other range"], [0, 1, 0]),
        (["cut", "wrong"], [0, 1, 0]),
        (["busy"] * 3 + ["cut"] + ["busy"] * 3, [0] * 4 + [1] * 4),  # progress earns the tries anew
    ],
)
def test_a_broken_download_goes_on_where_it_broke(server, digits, cache, faults, pieces):
    server.faults = {FIRST: faults}
    Shards(server.url).read(EVERYTHING[:1])
    assert server.starts[FIRST] == [piece * PIECE for piece in pieces]
    assert [path.read_bytes() for path in cache.glob("*.shard")] == [(digits / FIRST).read_bytes()]


def test_a_server_that_never_gets_further_is_given_up(server):
    server.faults = {FIRST: ["cut", "refuses range"] * 9}
    with pytest.raises(TaxoscopeError, match="again when the server is back"):
        Shards(server.url).read(EVERYTHING[:1])


def read_first(url, cache):
    os.environ.update(TAXOSCOPE_CACHE=str(cache), no_proxy="127.0.0.1")
    Shards(url).read(EVERYTHING[:1])


def test_a_download_outlives_a_kill_and_an_outage(server, digits, cache):
    server.faults = {FIRST: ["stalls", "cut"] + ["busy"] * 4}
    (process := FORKS.Process(target=read_first, args=(server.url, cache))).start()
    try:
        wait_until(lambda: [path.stat().st_size for path in cache.glob("*.fetching")] == [PIECE], seconds=60)
    finally:
        process.kill()
        process.join()
    with pytest.raises(TaxoscopeError, match="HTTP 503"):
        Shards(server.url).read(EVERYTHING[:1])
    assert Shards(server.url).read(EVERYTHING[:50]) == Shards(str(digits)).read(EVERYTHING[:50])
    assert server.starts[FIRST] == [0, PIECE] + [2 * PIECE] * 5


def test_a_damaged_copy_is_fetched_once_more_however_many_read_it(server, digits, cache):
    def everything(location):
        return (shards := Shards(location)).read(EVERYTHING), list(shards.paths())

    everything(server.url)
    for path in cache.glob("*.shard"):
        path.write_bytes(path.read_bytes()[::-1])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(everything, [server.url] * 4)) == [everything(str(digits))] * 4
    manifest = Shards(str(digits)).manifest
    assert {server.asked[file.name] for file in [*manifest.shards, manifest.paths]} == {2}


def test_a_sound_copy_of_a_shard_that_was_packed_wrong_is_not_fetched_again(server):
    shards = Shards(server.url)
    shards.index["offset"][0] += 1
    with pytest.raises(TaxoscopeError, match=f"{FIRST} is damaged: image 0"):
        shards.read(EVERYTHING[:1])
    assert server.asked[FIRST] == 1


def test_a_wrong_address_is_bad_input(server):
    with pytest.raises(TaxoscopeError, match="manifest.json: HTTP 404"):
        Shards(server.url + "/nothing")
    with pytest.raises(TaxoscopeError, match="Give a folder"):
        Shards("pipe://touch x")


def test_an_outage_is_a_failure_once_the_run_has_started(server, one_rank, tmp_path):
    for run, status in ((tmp_path / "new", 2), (one_rank, 1)):
        server.faults = {"manifest.json": ["busy"] * 9}
        with pytest.raises(TaxoscopeError, match="HTTP 503") as caught:
            taxoscope.train("digits_tida", server.url, run)
        assert caught.value.status == status


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ann:a/b@c?d@host/db", "postgresql://host/db"),
        ("https://token@host:8/x?signature=1", "https://host:8/x"),
        ("http://host:8/sets/v@2", "http://host:8/sets/v@2"),
    ],
)
def test_secrets_are_cut_from_urls(url, shown):
    assert without_secrets(url) == shown


def test_the_cache_stays_within_its_bound(server, digits, cache, monkeypatch):
    limit = 3 * (digits / "train-000000.tar").stat().st_size
    monkeypatch.setenv("TAXOSCOPE_CACHE_GB", str(limit / 2**30))
    sizes = []
    server.watch = lambda _: sizes.append(sum(path.stat().st_size for path in cache.glob("*")))
    assert Shards(server.url).read(EVERYTHING) == Shards(str(digits)).read(EVERYTHING)
    assert limit / 2 < max(sizes) <= limit


def test_room_is_made_of_abandoned_downloads_and_never_of_others_files(server, cache, monkeypatch):
    server.faults = {"train-000001.tar": ["cut"] + ["busy"] * 4}
    with pytest.raises(TaxoscopeError, match="HTTP 503"):
        Shards(server.url).read(EVERYTHING)
    (cache / "mine.shard").write_text("mine")
    monkeypatch.setenv("TAXOSCOPE_CACHE_GB", "0")
    Shards(server.url).read(EVERYTHING[-1:])
    assert sorted(path.suffix for path in cache.iterdir() if path.suffix != ".lock") == [".shard"] * 2
    assert (cache / "mine.shard").exists()


def test_s3(digits, cache, monkeypatch):
    with serving_s3(digits, monkeypatch):
        assert Shards("s3://lab/sets/digits/").read(EVERYTHING) == Shards(str(digits)).read(EVERYTHING)
        shards, ranges = Shards("s3://lab/sets/digits"), []
        shards._store._s3_client.meta.events.register(
            "before-send.s3.GetObject", lambda request, **_: ranges.append(request.headers.get("Range"))
        )
        first = shards.manifest.shards[0]
        (cache / f"{first.sha256}.shard").unlink()
        (cache / f"{first.sha256}.{first.size}.fetching").write_bytes((digits / FIRST).read_bytes()[:999])
        assert shards.read(EVERYTHING) == Shards(str(digits)).read(EVERYTHING) and ranges == [b"bytes=999-"]
        with pytest.raises(TaxoscopeError, match="NoSuchKey"):
            Shards("s3://lab/other")


def test_training_starts_before_everything_is_fetched(server, tmp_path, one_rank):
    run, steps_done = tmp_path / "run", {}
    server.watch = lambda name: steps_done.setdefault(name, len(losses(run)))
    done = forked(*train_arguments(server.url + "?token=secret", run))
    assert losses(run) == losses(one_rank)
    assert sum(steps > 0 for steps in steps_done.values()) >= 4
    assert json.loads((run / "run.json").read_text())["data"] == server.url.replace("ann:secret@", "")
    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert b"secret" not in stored and "secret" not in done.stdout + done.stderr
