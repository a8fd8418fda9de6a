import os
import shutil

os.environ["OMP_NUM_THREADS"] = "1"  # tests run two at a time, and compare bits between runs
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some hundred processes compiles the source again
if os.environ.get("TAXOSCOPE_TEST_GPU") != "1":  # the rank counts below exceed most machines' GPUs
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
from forked import forked, one_rank_process, place
from helpers import command, small_discovery, table, train_arguments, unsorted_photos

import taxoscope
from taxoscope.processes import collect_seldom
from taxoscope.storage import locked

collect_seldom()
for name in [name for name in os.environ if name.startswith("SLURM_")]:  # the tests may run inside an allocation
    del os.environ[name]


# Starting Python with torch is most of what a test can cost.
STARTERS = {"rank", "pretend_gpu", "one_rank", "two_ranks", "build_driver", "slurm", "study", "unbroken"}  # fixtures
STARTERS |= {"command", "start", "forked", "on_ranks", "Launch", "subprocess", "Popen", "inside"}  # helpers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not STARTERS.isdisjoint([*item.fixturenames, *item.function.__code__.co_names]):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device; run `make gpu-check`")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Make a folder once for all of the test workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def make(name, build):
        with locked(shared / f"{name}.lock"):
            if not (shared / f"{name}.done").exists():
                build(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return make


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TAXOSCOPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def rank(own_cache):
    """Calls a function in a process that is itself the one rank."""
    with one_rank_process() as call:
        yield call


@pytest.fixture(scope="session")
def build_driver(once):
    """Compile the kernels' source against the emulator, as a library that answers like the CUDA driver."""
    from pretend_gpu.driver import compile_driver

    if not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs g++")

    def build(name, *flags, source=None):
        return once(name, lambda folder: compile_driver(folder, *flags, source=source)) / "driver.so"

    return build


@pytest.fixture(scope="session")
def pretend_gpu(own_cache, build_driver):
    """As `rank`, in a process that has the pretend GPU."""
    from pretend_gpu.process import process

    with process(build_driver("driver"), place(0, 1) | {"MASTER_PORT": "0"}) as call:
        yield call


@pytest.fixture(scope="session")
def vit_folder(once):
    """Stands in for a pretrained backbone. Its random weights tell the colours of `helpers.picture` apart."""

    def save(folder):
        import timm
        import torch

        torch.manual_seed(0)
        timm.models.save_for_hf(timm.create_model("test_vit"), folder, safe_serialization=True)

    return once("vit", save)


@pytest.fixture(scope="session")
def digits(once):
    return once("digits", lambda out: taxoscope.pack("dataset:digits", out))


@pytest.fixture(scope="session")
def one_rank(once, digits):
    """An unbroken run of 20 steps, with checkpoints at 7, 14 and 20."""
    return once("one_rank", lambda run: forked(*train_arguments(digits, run)))


@pytest.fixture(scope="session")
def two_ranks(once, digits):
    """The same on two ranks, under ZeRO 2."""
    return once("two_ranks", lambda run: command(*train_arguments(digits, run, {"train.zero_stage": 2}), "--nproc", 2))


@pytest.fixture
def discover(rank, vit_folder, tmp_path):
    """Returns the rows of `assignments.csv` by path."""

    def call(folder="photos", run="run", settings=None, **options):
        overrides = small_discovery(vit_folder) | (settings or {})
        rank(taxoscope.discover, tmp_path / folder, tmp_path / run, overrides=overrides, **options)
        return {row["path"]: row for row in table(tmp_path / run / "assignments.csv")}

    return call


@pytest.fixture
def names():
    """Of the known classes in `discovered`. Each means something to a browser, a spreadsheet or a plot."""
    return ["<img src=x onerror=alert(1)>", "=1+1", "$a_{$\"'&amp;<!--<script>"]


@pytest.fixture
def discovered(once, rank, vit_folder, names):
    def build(folder):
        unsorted_photos(folder / "photos", names)
        settings = small_discovery(vit_folder) | {"train.precision": "fp32"}  # as ONNX is, on any processor
        rank(taxoscope.discover, folder / "photos", folder / "run", overrides=settings)

    return once("discovered", build)
