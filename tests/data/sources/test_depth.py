"""Images of more than eight bits get one range for the whole set."""

import io
import struct
import zlib

import numpy as np
import pytest
from foreign import write_samples
from helpers import small_discovery, table
from PIL import Image

import taxoscope
from taxoscope.data.shards import Shards

SLOPE = np.add.outer(np.arange(32), np.arange(32)) / 62


def png_48(values):
    """Pillow writes no colour of sixteen bits."""

    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def encode(values, kind):
    if kind == "colour.png":
        return png_48(np.stack([values] * 3, axis=2))
    if kind == "colour.ppm":
        return b"P6 %d %d 65535\n" % values.shape[::-1] + np.stack([values] * 3, axis=2).astype(">u2").tobytes()
    name, _, suffix = kind.partition(".")
    Image.fromarray(values.astype(name)).save(out := io.BytesIO(), suffix.upper())
    return out.getvalue()


def stored(folder):
    shards = Shards(str(folder))
    images = (Image.open(io.BytesIO(content)).convert("L") for content in shards.read(np.arange(len(shards.index))))
    return {
        path.rpartition("/")[2][0]: np.asarray(image, int) for path, image in zip(shards.paths(), images, strict=True)
    }


@pytest.mark.parametrize("way", ["folder", "tar", "in place"])
@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("uint16.tiff", 150, 1050),
        ("colour.png", 0, 4095),
        ("colour.ppm", 0, 4095),
        ("float32.tiff", 4000, 25000),
        ("float32.tiff", -0.002, 0.004),
        ("int32.tiff", -1000, 3000),
    ],
)
def test_a_set_fills_the_greys_and_a_dim_image_stays_dim(tmp_path, kind, low, high, way):
    suffix, shares = kind.partition(".")[2], {"a": SLOPE, "b": SLOPE / 2}
    files = {name: encode(low + (high - low) * share, kind) for name, share in shares.items()}
    (tmp_path / "in").mkdir()
    if way == "folder":
        for name, content in files.items():
            (tmp_path / f"in/{name}.{suffix}").write_bytes(content)
    else:
        write_samples(tmp_path / "in/set.tar", {name: {suffix: content} for name, content in files.items()})
    found = stored(taxoscope.pack(tmp_path / "in", tmp_path / "out", in_place=way == "in place"))
    assert max(np.abs(found[name] - 255 * share).max() for name, share in shares.items()) <= 5


def test_hot_pixels_and_gaps_set_nothing(tmp_path):
    values = (1000 + 100 * np.tile(SLOPE, (4, 4))).astype(np.float32)
    values[0, :3], values[1:4] = (65535, np.nan, -3.4e38), -9999
    (tmp_path / "in").mkdir()
    Image.fromarray(values).save(tmp_path / "in/a.tif")
    assert Shards(str(taxoscope.pack(tmp_path / "in", tmp_path / "out"))).manifest.levels == {"float": (1000, 1100)}


def test_a_run_keeps_its_range_for_later_rounds_and_for_predict(rank, vit_folder, tmp_path):
    random = np.random.default_rng(0)

    def scan(path, brightness):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(brightness, brightness + 60, (32, 32), np.uint16)).save(tmp_path / path)

    for number in range(6):
        for name, brightness in (("dim", 100), ("bright", 900)):
            scan(f"photos/{name if number < 3 else 'unlabelled'}/{name}{number}.tif", brightness)
    rank(taxoscope.discover, tmp_path / "photos", tmp_path / "run", overrides=small_discovery(vit_folder, classes=2))
    levels = Shards(str(tmp_path / "run/.photos")).manifest.levels
    for name, brightness in (("dim", 100), ("bright", 900)):
        scan(f"{name}/new.tif", brightness)
        assert [row["category"] for row in taxoscope.load(tmp_path / "run").predict(tmp_path / name)] == [name]
    scan("photos/brighter.tif", 3000)
    rank(taxoscope.discover, tmp_path / "photos", tmp_path / "run")
    assert Shards(str(tmp_path / "run/.photos")).manifest.levels == levels == {"integer": (100, 959)}
    assert len(table(tmp_path / "run/assignments.csv")) == 13
