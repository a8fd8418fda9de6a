import base64
import http.server
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from forked import forked
from helpers import losses, train_arguments

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data import remote
from taxoscope.data.shards import Shards
from taxoscope.urls import without_secrets

EVERYTHING = np.arange(1797)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "PAUSES", (0.01,) * 4)
    return tmp_path / "cache"


@pytest.fixture
def server(digits):
    """Serves the digits to ann:secret. `faults` lists, by file, what goes wrong with its next requests."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].removeprefix("/digits/")
            served.asked[name] += 1
            served.watch(name)
            fault = served.faults[name].pop(0) if served.faults.get(name) else None
            if self.headers["Authorization"] != "Basic " + base64.b64encode(b"ann:secret").decode():
                return self.send_error(401)
            if fault == "busy" or not (digits / name).is_file():
                return self.send_error(503 if fault else 404)
            content = (digits / name).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({"cut": content[:999], "wrong": content[::-1]}.get(fault, content))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.asked, served.faults, served.watch = Counter(), {}, lambda name: None
        served.url = f"http://ann:secret@127.0.0.1:{served.server_port}/digits"
        threading.Thread(target=served.serve_forever, args=(0.02,), daemon=True).start()
        yield served
        served.shutdown()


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
    assert {path.suffix for path in cache.iterdir()} == {".lock"}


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


def test_s3(digits, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    s3.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.get_host_and_port()[1]}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "testing")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="lab")
        for file in digits.iterdir():
            client.upload_file(str(file), "lab", f"sets/digits/{file.name}")
        assert Shards("s3://lab/sets/digits/").read(EVERYTHING) == Shards(str(digits)).read(EVERYTHING)
        with pytest.raises(TaxoscopeError, match="NoSuchKey"):
            Shards("s3://lab/other")
    finally:
        s3.stop()


def test_training_starts_before_everything_is_fetched(server, tmp_path, one_rank):
    run, steps_done = tmp_path / "run", {}
    server.watch = lambda name: steps_done.setdefault(name, len(losses(run)))
    done = forked(*train_arguments(server.url + "?token=secret", run))
    assert losses(run) == losses(one_rank)
    assert sum(steps > 0 for steps in steps_done.values()) >= 4
    assert json.loads((run / "run.json").read_text())["data"] == server.url.replace("ann:secret@", "")
    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert b"secret" not in stored and "secret" not in done.stdout + done.stderr
