"""Tars as other programs write them, and servers on loopback that honour ranges."""

import base64
import http.server
import io
import json
import re
import threading
from contextlib import contextmanager

import numpy as np
import webdataset
from PIL import Image


def encoded(seed, kind="JPEG", size=(12, 10), mode="RGB", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def write_samples(path, samples):
    """Stock WebDataset puts a PAX header before each member."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, webdataset.TarWriter(file, encoder=False) as writer:
        for key, members in samples.items():
            writer.write({"__key__": key, **members})
    return path


def timm_tars(folder, labels=range(12), each=8, tested=2, size=(12, 10)):
    """Write a training tar for each label, and one for validation. Return each path's label and bytes."""
    truth = {}

    def sample(key, label):
        truth[f"{key}.jpg"] = str(label), (image := encoded(len(truth), size=size))
        notes = {"label": label, "width": size[0], "height": size[1], "parity": ["even", "odd"][label % 2]}
        return key, {"jpg": image, "cls": str(label).encode(), "json": json.dumps(notes).encode()}

    for number, label in enumerate(labels):
        write_samples(folder / f"set-train-{number:04d}.tar", dict(sample(f"n{label}_{n}", label) for n in range(each)))
    held_out = dict(sample(f"val{label}_{n}", label) for label in labels for n in range(tested))
    write_samples(folder / "set-validation-00.tar", held_out)
    (folder / "_info.json").write_text("{}")
    return truth


def contents(shards):
    """Return each path's label and bytes, as Taxoscope reads them."""
    names, ids = [*shards.manifest.classes, None], np.random.default_rng(0).permutation(len(shards.index))
    paths = list(shards.paths())
    return {paths[n]: (names[shards.index["label"][n]], x) for n, x in zip(ids, shards.read(ids), strict=True)}


@contextmanager
def serving_ranges(folder):
    """Serve `folder` to ann:secret. `faults` lists what goes wrong with the next requests for more than a byte."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            if self.headers["Authorization"] != "Basic " + base64.b64encode(b"ann:secret").decode():
                return self.send_error(401)
            if not (file := folder / self.path.partition("?")[0].lstrip("/")).is_file():
                return self.send_error(404)
            content, (first, last) = file.read_bytes(), re.findall(r"(\d+)-(\d*)", self.headers["Range"])[0]
            fault = served.faults.pop(0) if served.faults and last != "0" else None
            if fault == "busy":
                return self.send_error(503)
            part = content[int(first) : int(last) + 1 if last else None] if served.ranges else content
            self.send_response(206 if served.ranges else 200)
            if served.ranges:
                self.send_header("Content-Range", f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(part)))
            self.send_header("ETag", f'"{file.stat().st_mtime_ns}"')
            self.end_headers()
            self.close_connection = fault == "cut"
            served.sent.append((self.client_address, len(part)))
            self.wfile.write({"cut": part[: len(part) // 2], "wrong": part[::-1]}.get(fault, part))

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """A client may hang up on a whole file."""

    with Server(("127.0.0.1", 0), Handler) as served:
        served.faults, served.sent, served.ranges = [], [], True
        served.url = f"http://ann:secret@127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.02,), daemon=True).start()
        yield served
        served.shutdown()


@contextmanager
def serving_s3(folder, monkeypatch):
    """Put the files of `folder` in a mock of S3 on loopback, and yield their URL."""
    import boto3
    from moto.server import ThreadedMotoServer

    (s3 := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.get_host_and_port()[1]}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "testing")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        (client := boto3.Session().client("s3")).create_bucket(Bucket="lab")
        for file in folder.iterdir():
            client.upload_file(str(file), "lab", f"sets/{folder.name}/{file.name}")
        yield f"s3://lab/sets/{folder.name}"
    finally:
        s3.stop()
