"""How long the review page takes, in Chromium. The targets are 1 s for a page of photos, and 200 ms for an action.

python -m benchmarks.review_speed RUN
python -m benchmarks.review_speed make CIFAR100_SHARDS FOLDER [SIDE]    makes FOLDER/run, of 50,000 photos

Every action is undone again.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
from playwright.sync_api import Page, sync_playwright

import taxoscope
from taxoscope.data.shards import Shards

from .measuring import report, seconds
from .tasks import Pool, Task, write_folder

# Each returns once the page shows the result. Photos below the fold load when they are scrolled to.
SHOW = """async (query) => {
  history.pushState(null, "", hashOf(query));
  await refresh();
  const images = [...document.querySelectorAll("#content img")];
  const visible = images.filter((image) => image.getBoundingClientRect().top < innerHeight);
  await Promise.all(visible.map((image) => new Promise((loaded) => { image.onload = loaded; })));
  await Promise.all(visible.map((image) => image.decode()));
}"""
ACT = "([kind, details]) => act(shown.stamp, kind, {...details, photos: shown.ids.slice(0, 50)})"
UNDO = "() => act(state.stamp, 'undo', {entry: state.undo.entry})"


def make(cifar: str, folder: str, side: str = "126") -> None:
    """60 of 100 classes are known, and a tenth of their photos are labelled."""
    shards, rows = Shards(cifar), np.arange(50_000)
    truth, pool = shards.index["label"][rows], Pool(shards, 126, rows, None)
    labels = np.where((truth < 60) & (rows % 10 == 0), truth, -1)
    write_folder(Task("", None, shards.manifest.classes, 60, truth, labels, pool, rows), Path(folder) / "photos")
    taxoscope.discover(Path(folder) / "photos", Path(folder) / "run", overrides=[f"model.image_size={side}"])


def _times(page: Page) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {}

    def timed(name: str, script: str, argument: object = None) -> None:
        times.setdefault(name, []).append(seconds(lambda: page.evaluate(script, argument)))
        assert "failed" not in page.get_attribute("#said", "class") if page.is_visible("#said") else True

    names = page.evaluate("[...state.categories].sort((a, b) => b.size - a.size).map(({name}) => name)")
    for name, other in zip(names[:5], names[5:], strict=False):
        timed("a category's page", SHOW, {"category": name})
        timed("an action at once", ACT, ["confirm", {}])  # while photos just below the fold may still load
        page.evaluate(UNDO)
        page.wait_for_timeout(1000)
        for kind, details in (("move", {"to": other}), ("confirm", {}), ("reject", {})):
            timed(f"{kind} 50 photos", ACT, [kind, details])
            timed("undo", UNDO)
        timed("the doubtful photos' page", SHOW, {"view": "doubtful"})
        timed("a question", SHOW, {"view": "questions"})
    return times


def main(run: str) -> None:
    command = [sys.executable, "-m", "taxoscope", "review", run]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1360, "height": 820})
            page.goto(server.stdout.readline().strip())
            page.wait_for_selector("#content > *")
            times = _times(page)
            report(
                {"photos": page.evaluate("state.photos")}
                | {name: [median(own), max(own)] for name, own in times.items()}
            )
        finally:
            server.terminate()


if __name__ == "__main__":
    make(*sys.argv[2:]) if sys.argv[1] == "make" else main(sys.argv[1])
