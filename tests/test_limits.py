"""Input past a stated limit is refused quickly: each command runs under a cap on memory and on processor time."""

import os

import pytest
from helpers import TAXOSCOPE, command, picture
from PIL import Image

CAPPED = ["prlimit", f"--data={2**30}", "--cpu=20", *TAXOSCOPE]


def sparse(path, size):
    path.write_text("path,label\n")
    os.truncate(path, size)


def chain(path):
    path.write_text("parent,child\n" + "".join(f"n{n},n{n + 1}\n" for n in range(50_000)) + "n50000,a\n")


def huge_image(path):
    Image.new("L", (1, 1)).save(image := path.with_name("in") / "a/huge.bmp")
    image.write_bytes((content := image.read_bytes())[:18] + (60_000).to_bytes(4, "little") * 2 + content[26:])
    path.write_text("a\n")


@pytest.mark.parametrize(
    ("make", "words", "message"),
    [
        (lambda path: sparse(path, 2**30 + 1), "pack in out --labels", "larger than the limit"),
        (lambda path: path.write_text("x" * 10**7), "pack in out --labels", "longer than the limit"),
        (chain, "pack in out --taxonomy", "deeper than 100 levels"),
        (huge_image, "pack in out --classes", "500 megapixels"),
        (lambda path: sparse(path, 2**20 + 1), "recipes", "larger than the limit"),
        (lambda path: path.write_text("a: &a [x, x]\nb: [*a, *a]\n"), "recipes", "alias"),
        (lambda path: path.write_text("a: " + "[\n" * 400_000), "recipes", "nested"),
    ],
)
def test_past_a_limit(tmp_path, make, words, message):
    picture(tmp_path / "in/a/1.png", 0)
    make(tmp_path / "given")
    assert message in command(*words.split(), "given", prefix=CAPPED, cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "out").exists()
