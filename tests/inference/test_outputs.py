"""An output replaces only an earlier one of its kind, and a table of predictions can be corrected and passed back."""

import os
import shutil

import pytest
from forked import forked
from helpers import photo, table

from taxoscope import TaxoscopeError
from taxoscope.discovery.options import Arguments
from taxoscope.discovery.rounds import open_round, run_lock
from taxoscope.launcher import api
from taxoscope.records.rounds import DiscoveryRun


@pytest.fixture
def run(discovered, tmp_path):
    return shutil.copytree(discovered / "run", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))


@pytest.fixture
def new(tmp_path):
    """Their names are those of other photos of the run."""
    for number in range(4):
        photo(tmp_path / f"new/0-1{number}.png", 90 + number, tint=1)
    return tmp_path / "new"


def test_only_an_earlier_table_is_replaced(run, new, tmp_path):
    earlier = api.predict(run, new, tmp_path / "earlier.csv")
    (tmp_path / "link.csv").symlink_to(earlier)
    (tmp_path / "dangling.csv").symlink_to(tmp_path / "nothing")
    (tmp_path / "labels.csv").write_text("path,label\n")
    (tmp_path / "x.skipped.csv").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    theirs = ["new/0-10.png", "run/model.safetensors", "run/assignments.csv", "labels.csv"]
    before = [(tmp_path / name).read_bytes() for name in theirs]
    for name in (*theirs, "link.csv", "dangling.csv", "pipe", "x.csv"):
        with pytest.raises(TaxoscopeError, match=r"left alone|belongs to a run"):
            api.predict(run, new, tmp_path / name, skip_bad=True)
    assert [(tmp_path / name).read_bytes() for name in theirs] == before

    photo(new / "more.png", 99, tint=2)
    (tmp_path / "empty").touch()
    assert [len(table(api.predict(run, new, out))) for out in (earlier, tmp_path / "empty")] == [5, 5]
    assert not list(tmp_path.glob("*.kept-*"))
    earlier.write_text(edited := earlier.read_text().replace("false", "FALSE"))
    api.predict(run, new, earlier)
    assert (tmp_path / "earlier.kept-1.csv").read_text() == edited != earlier.read_text()


def test_predictions_go_to_standard_output(run, new, tmp_path):
    printed = forked("predict", run, new, "--out", "/dev/stdout").stdout
    assert printed == api.predict(run, new, tmp_path / "out.csv").read_text()


def test_export_and_report_keep_what_they_did_not_write(run, tmp_path, capsys):
    (tmp_path / "theirs.onnx").write_text("theirs")
    with pytest.raises(TaxoscopeError, match="not an earlier export"):
        api.export(run, tmp_path / "theirs.onnx")
    api.report(run)
    (run / "report.html").write_text("my notes")
    api.report(run)
    assert [file.read_text() for file in run.glob("report.kept-*")] == ["my notes"]
    assert "kept as" in capsys.readouterr().err


def test_only_the_edited_rows_of_predictions_become_labels(discovered, run, new, tmp_path):
    photos = shutil.copytree(discovered / "photos", tmp_path / "photos")
    rows = table(out := api.predict(run, new, tmp_path / "out.csv"))
    shutil.rmtree(f"{os.environ['TAXOSCOPE_CACHE']}/predictions")

    def labelled():
        with run_lock(DiscoveryRun(run)):
            job = open_round(Arguments(str(photos), out), DiscoveryRun(run), 1)
        paths, pools = list(job.shards.paths()), job.split.pools
        return {paths[n]: pools.known[pools.labels[n]] for n in pools.labelled if paths[n].startswith("unlabelled")}

    assert labelled() == {}
    out.write_text(out.read_text().replace(rows[0]["category"], "ibis", 1))
    assert labelled() == {}  # the corrected photo is not here yet, and its namesake is another
    new.rename(photos / "unlabelled/later")
    assert labelled() == {"unlabelled/later/0-10.png": "ibis"}
