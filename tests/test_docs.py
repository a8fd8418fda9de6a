"""The manual's commands run as written, on stand-in data and shortened, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, photo_folder, picture, unsorted_photos

from taxoscope.launcher import api
from taxoscope.trainer import recipes

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = ["train.steps=2", "train.batch_size=8", "tracking.enabled=false"]


def follow(blocks, folder, vit_folder):
    """In the rank's process. A job script's runs are made directly; tests/launcher submits the scripts themselves."""
    import contextlib
    import glob

    from taxoscope.discovery.review.session import ReviewSession
    from taxoscope.launcher.cli import app
    from taxoscope.records.rounds import DiscoveryRun

    def run(*words):
        small = {
            "discover": [*SMALL, f"model.backbone={vit_folder}", "model.image_size=32"],
            "train": [*SMALL, "model.backbone=resnet10t", "model.widths=[4,4,4,4]"],
        }
        words = [match for word in words for match in sorted(glob.glob(word)) or [word]]
        words = ["stand-in" if word == "dataset:cifar100" else word for word in words]
        app(shlex.split(shlex.join(words).replace(" --nproc 2", "")) + small.get(words[0], []), standalone_mode=False)

    done = 0
    with contextlib.chdir(folder):
        for language, block in blocks:
            if language == "python":
                exec(block, {})
                done += 1
                continue
            for words in filter(None, (shlex.split(line, comments=True) for line in block.splitlines())):
                if words[:2] == ["taxoscope", "review"]:  # it would serve for ever
                    assert ReviewSession(DiscoveryRun(Path(words[2])), None).current.pending == 0
                elif words[0] == "taxoscope":
                    run(*words[1:])
                    done += 1
                elif "--data" in words:
                    place = next(n for n, word in enumerate(words) if word.endswith(".sh"))
                    if (recipe := words[place + 1]) == "cifar100_tida":
                        row = "/h" * ("sweep" in words[place])
                        run("train", recipe, *words[-2:], "--run", f"runs/{recipe}{row}/seed-0")
    return done


@pytest.mark.parametrize(("page", "commands"), [("README.md", 7), ("docs/photos.md", 5), ("docs/papers.md", 4)])
def test_a_pages_commands_run_in_order(page, commands, rank, vit_folder, tmp_path):
    unsorted_photos(tmp_path / "photos", labelled=3, unlabelled=5)
    picture(tmp_path / "more/new.jpg", 0)
    photo_folder(tmp_path / "stand-in")
    blocks = re.findall(r"```(bash|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert rank(follow, blocks, tmp_path, vit_folder) == commands


def test_the_python_pages_examples_run_in_order(rank, vit_folder, tmp_path):
    unsorted_photos(tmp_path / "photos", labelled=3, unlabelled=5)
    picture(tmp_path / "more/new.jpg", 0)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    for usual, small in (("facebook/dinov2-small", vit_folder), ("224", 32), ('steps": 100', 'steps": 2')):
        code = code.replace(usual, str(small))
    assert rank(follow, [("python", code)], tmp_path, vit_folder) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_scripts_and_keys_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    assert [path for path in re.findall(r"\bslurm/[\w/.]*\w", text) if not (ROOT / path).exists()] == []
    assert [
        name for name in re.findall(r"benchmarks\.(\w+)", text) if not (ROOT / f"benchmarks/{name}.py").exists()
    ] == []
    keys = {key for name in recipes.names() for key in recipes.load(name).flat()}
    keys |= {"method.epsilon"} if page.name == "own_method.md" else set()  # the example's own
    assert {*re.findall(r"\b((?:train|method|split|model|log|tracking|checkpoint)\.\w+)=", text)} <= keys


def test_the_results_page_quotes_every_recipes_published_figures():
    text = (ROOT / "docs/results.md").read_text()
    for name in recipes.names():
        if published := api.recipes(name)["published"]:
            figures = " / ".join(f"{published[key]:g}" for key in ("all", "seen", "novel"))
            assert figures in re.sub(r"(\d)\.0\b", r"\1", text), name
