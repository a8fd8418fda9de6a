import json
import sys
import zipfile

import pytest
import yaml
from forked import forked
from helpers import ROOT, command, photo_folder, train_arguments

import taxoscope
from taxoscope.launcher import api


def test_help_leaves_torch_alone_and_a_rank_leaves_mlflow_alone():
    script = (
        "import sys, taxoscope; taxoscope.train; from taxoscope.launcher import cli\n"
        "for words in (['--help'], ['train', '--help'], ['recipes']): cli.app(words, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules\n"
        "import taxoscope.inference.stored\n"
        "assert not {'deepspeed', 'mlflow'} & set(sys.modules)\n"
        "import taxoscope.trainer.training\n"
        "assert not {'sklearn', 'mlflow'} & set(sys.modules)  # importing MLflow starts its telemetry"
    )
    assert "digits_tida" in command("-c", script, prefix=[sys.executable]).stdout


def test_the_demo_learns_and_says_where_to_look(tmp_path):
    done = command("demo", "--run", "demo", cwd=tmp_path)
    assert json.loads((tmp_path / "demo/results.json").read_text())["all"] >= 80
    assert f"sqlite:///{tmp_path}/mlflow.db" in done.stdout and (tmp_path / "mlflow.db").exists()
    assert "Warning" not in done.stderr


def test_recipes_and_doctor():
    printed = yaml.safe_load(command("recipes", "imagenet100_tida").stdout)
    assert (printed["model"]["backbone"], printed["augment"]["min_area"]) == ("resnet50", 0.2)
    assert api.doctor()["kernels"] == "torch (the fused kernels need a CUDA device)"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["train.stepz=1"], "Did you mean train.steps?"),
        (["--data", "nowhere"], "nowhere does not exist"),
        (["--nproc", "17"], "train.batch_size=16 is smaller than the 17 ranks"),
        (["--nproc", "0"], "Give 1 or more"),
        (["classes=3"], "too few for 5 known classes"),
        (["split.known_classes=11"], "the data has 10 classes"),
        (["split.known_classes=[cat]"], "names 'cat'"),
        (["--run", "mine"], "mine exists and is not a run"),
        (["--run", "mine/notes.txt/run"], "Not a directory"),
        (["model.backbone=resnet19", "--nproc", "2"], "not a timm model"),
    ],
)
def test_bad_input_is_one_message_and_status_2(digits, tmp_path, extra, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("kept")
    done = command(*train_arguments(digits, "run"), *extra, status=2, cwd=tmp_path)
    assert message in done.stderr and done.stderr.count("\n") == 1 and done.stdout == ""
    assert [path.name for path in tmp_path.rglob("[!.]*") if path.is_file()] == ["notes.txt"]


def test_partly_labelled_data_needs_a_class_count_and_names_cannot_drive_the_terminal(tmp_path):
    data = taxoscope.pack(photo_folder(tmp_path / "in", names=["a", "unlabelled"], test=0), tmp_path / "data")
    assert "Set classes=N" in command(*train_arguments(data, tmp_path / "run"), status=2).stderr
    done = forked(*train_arguments(data, tmp_path / "run", {"classes": 3, "train.steps": 1}))
    assert "No scores" in done.stdout
    assert "\\x1b[2J" in command("eval", "\x1b[2J", status=2).stderr


def test_a_wheel_holds_one_import_name_and_all_of_its_files(tmp_path):
    copy = tmp_path / "source"
    copy.mkdir()
    parts = [link.name for link in (ROOT / "taxoscope").iterdir() if link.is_symlink()]
    command("-a", *(ROOT / name for name in (*parts, "taxoscope", "pyproject.toml", "README.md")), copy, prefix=["cp"])
    # As under pip, the folder is not on the path. There `kernels/` would hide Hugging Face's package of that name.
    building = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    command("-I", "-c", building, prefix=[sys.executable], cwd=copy)
    (wheel,) = tmp_path.glob("*.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for part in parts for path in (ROOT / part).rglob("*.*") if "__pycache__" not in path.parts)
    assert {name.partition("/")[0] for name in names} == {"taxoscope"}
    assert {f"taxoscope/{path.relative_to(ROOT)}" for path in files} <= names


def test_an_error_leaves_out_a_urls_password(tmp_path):
    done = command("pack", "dataset:digits", tmp_path / "out", "--labels", "https://ann:pw@127.0.0.1/l.csv", status=2)
    assert "127.0.0.1/l.csv" in done.stderr and "ann:pw" not in done.stderr


def test_a_name_that_the_terminal_cannot_show_is_spelled_out(tmp_path):
    (tmp_path / "h\u00e9ron.yaml").write_text("extends: digits_tida\n")
    shown = command("recipes", tmp_path / "h\u00e9ron.yaml", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "h\\xe9ron" in shown.casefold()


def test_gpus_that_cuda_cannot_start_are_explained(monkeypatch, capsys):
    import torch

    from taxoscope.trainer.device.hardware import usable_gpus

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    for name, stand_in in {"device_count": lambda: 2, "is_available": lambda: False, "init": init}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert api.doctor()["gpus"] == "unusable: The NVIDIA driver on your system is too old."
    assert usable_gpus() == 0 and "too old. Training on the CPU" in capsys.readouterr().err
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(taxoscope.TaxoscopeError, match="too old"):
        usable_gpus()


def test_a_wrong_path_raises_in_python_what_the_command_reports(digits, one_rank, tmp_path):
    (tmp_path / "file").touch()
    for call in (
        lambda out: taxoscope.pack(digits, out),
        lambda out: taxoscope.discover(digits, out),
        lambda out: taxoscope.load(one_rank).write(digits, out),
    ):
        with pytest.raises(taxoscope.TaxoscopeError, match="Not a directory") as caught:
            call(tmp_path / "file/under/it")
        assert caught.value.status == 2
