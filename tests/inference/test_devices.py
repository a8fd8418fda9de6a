"""Machines whose GPUs cannot be used. Only torch's calls into CUDA and NVML are stood in for: its logic runs."""

import os
from types import SimpleNamespace

import pytest
import torch
from forked import one_rank_process
from helpers import SHORT, losses

import taxoscope
import taxoscope.trainer.engine  # imports DeepSpeed
from taxoscope import TaxoscopeError
from taxoscope.inference.devices import best_device
from taxoscope.kernels import neighbours
from taxoscope.launcher import api
from taxoscope.trainer.device.hardware import usable_gpus, use_bfloat16

CUDA_12, CUDA_13 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
V100, A100 = (7, 0), (8, 0)
OLD_DRIVER, NO_DRIVER = "The NVIDIA driver on your system is too old.", "Found no NVIDIA driver on your system."
# What Slurm 22.05 sets for a step of a job with these flags, and for the shell of salloc.
STEP = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_STEP_ID": "0"}
GIVEN = STEP | {"SLURM_GPUS_ON_NODE": "2", "SLURM_JOB_GPUS": "0,1", "SLURM_STEP_GPUS": "0,1"}
JOBS = {
    "--gres=gpu:2": GIVEN,
    "--gpus-per-node=2": GIVEN | {"SLURM_GPUS_PER_NODE": "2"},
    "--gpus-per-node=0": STEP | {"SLURM_GPUS_PER_NODE": "0"},
    "--gpus=0": STEP | {"SLURM_GPUS": "0"},
    "--gpus=2, srun --gres=none": STEP | {"SLURM_GPUS": "2", "SLURM_JOB_GPUS": "0,1"},
    "no flag": STEP,
    "salloc --gpus=2": {"SLURM_JOB_ID": "7", "SLURM_GPUS": "2"},
}


def pretend(patch, gpus=(), code=CUDA_13, error=None, cuda="13.0", hip=None, cudnn=91002, env=None):
    """NVML lists GPUs of these capabilities, torch holds `code`, and starting CUDA raises `error`."""

    def start():
        if error:
            raise RuntimeError(error)

    def properties(index):
        return SimpleNamespace(name=f"Card {index}", major=gpus[index][0], minor=gpus[index][1])

    for name in [name for name in os.environ if name.startswith("SLURM") or name.endswith("_VISIBLE_DEVICES")]:
        patch.delenv(name)
    for name, value in {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **(env or {})}.items():  # as DeepSpeed leaves it
        patch.setenv(name, value)
    for owner, name, value in (
        (torch._C, "_cuda_init", start),
        (torch._C, "_cuda_getDeviceCount", lambda: 0 if error else len(gpus)),
        (torch._C, "_cuda_getArchFlags", lambda: code),
        (torch.cuda, "_raw_device_count_nvml", lambda: len(gpus)),
        (torch.cuda, "_raw_device_count_amdsmi", lambda: len(gpus)),
        (torch.cuda, "_get_device_properties", properties),
        (torch.cuda, "_cudart", object()),
        (torch.cuda, "_initialized", False),
        (torch.cuda, "_cached_device_count", None),
        (torch.cuda, "_queued_calls", [(torch.cuda._check_capability, []), (torch.cuda._check_cubins, [])]),
        (torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)()),
        (torch.backends.cudnn, "version", lambda: cudnn),
        (torch.version, "cuda", cuda),
        (torch.version, "hip", hip),
    ):
        patch.setattr(owner, name, value, raising=False)
    if not (cuda or hip):
        patch.delattr(torch._C, "_cuda_getDeviceCount")


UNUSABLE = [
    ({"gpus": [A100] * 2, "error": OLD_DRIVER}, "too old"),
    ({"gpus": [V100]}, "whl/cu126"),
    ({"gpus": [V100], "code": CUDA_12, "cuda": "12.8", "cudnn": 91900}, "cuDNN"),
    ({"gpus": [(12, 0)], "code": CUDA_12, "cuda": "12.6"}, "whl/cu130"),
]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("machine", "message"), UNUSABLE)
def test_an_unusable_gpu_gives_way_to_the_cpu(monkeypatch, capsys, machine, message):
    pretend(monkeypatch, **machine)
    assert torch.cuda.is_available()
    assert best_device(quiet=True).type == "cpu" and not capsys.readouterr().err
    assert best_device().type == "cpu" and message in capsys.readouterr().err
    assert usable_gpus() == 0 and message in capsys.readouterr().err
    found = api.doctor()
    assert found["gpus"].startswith("unusable") and message in found["gpus"]


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        *UNUSABLE,
        ({"cuda": None}, "built without CUDA"),
        ({"error": NO_DRIVER}, "no NVIDIA driver"),
        ({"error": "No CUDA GPUs are available", "env": {"CUDA_VISIBLE_DEVICES": ""}}, "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
@pytest.mark.parametrize("job", ["--gres=gpu:2", "--gpus-per-node=2"])
def test_a_job_that_cannot_use_its_gpus_is_refused(monkeypatch, capsys, machine, message, job):
    pretend(monkeypatch, **machine | {"env": JOBS[job] | machine.get("env", {})})
    with pytest.raises(TaxoscopeError, match=f"{message}.*ask for no GPU") as caught:
        usable_gpus()
    assert caught.value.status == 2 and not capsys.readouterr().err
    assert best_device().type == "cpu" and message in capsys.readouterr().err


def test_the_shell_of_salloc_is_told_to_use_srun(monkeypatch):
    pretend(monkeypatch, error=NO_DRIVER, env=JOBS["salloc --gpus=2"])
    with pytest.raises(TaxoscopeError, match="with srun"):
        usable_gpus()


@pytest.mark.parametrize("job", ["--gpus-per-node=0", "--gpus=0", "--gpus=2, srun --gres=none", "no flag", None])
def test_without_gpus_the_cpu_trains_in_silence(monkeypatch, capsys, job):
    pretend(monkeypatch, error=NO_DRIVER, env=JOBS.get(job))
    assert (usable_gpus(), best_device().type, capsys.readouterr().err) == (0, "cpu", "")


def test_a_gpu_that_slurm_did_not_give_stops_a_job_unless_it_asked_for_none(monkeypatch):
    pretend(monkeypatch, [V100], env=JOBS["--gpus-per-node=0"])
    assert usable_gpus() == 0
    pretend(monkeypatch, [V100], env=JOBS["no flag"])
    with pytest.raises(TaxoscopeError, match="cu126"):
        usable_gpus()


@pytest.mark.parametrize(
    ("gpu", "code", "usable"),
    [
        (V100, CUDA_12, True),
        ((8, 9), CUDA_13, True),
        ((13, 0), CUDA_13, True),
        (A100, "sm_86 sm_90", False),
        (A100, "sm_70", False),
        (A100, "sm_70 compute_70", True),
        (A100, "compute_90", False),
        ((9, 0), "sm_90a", True),
        ((10, 3), "sm_100a compute_90a", False),
        ((10, 3), "sm_100f", True),
        ((12, 0), "compute_100f", False),
        (A100, None, True),
    ],
)
def test_which_code_runs_on_which_gpu(monkeypatch, gpu, code, usable):
    pretend(monkeypatch, [gpu] * 2, code)
    assert (usable_gpus(), best_device().type) == ((2, "cuda") if usable else (0, "cpu"))


def test_rocm_is_not_judged_by_cudas_rules(monkeypatch):
    pretend(monkeypatch, [(9, 4)], "gfx90a gfx942", cuda=None, hip="7.0", env=GIVEN)
    assert (usable_gpus(), best_device().type) == (1, "cuda")


def test_an_old_second_gpu_matters_only_if_a_rank_needs_it(monkeypatch):
    pretend(monkeypatch, [A100, V100], env={"LOCAL_WORLD_SIZE": "1"})
    assert usable_gpus() and best_device().type == "cuda"
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(TaxoscopeError, match="Card 1.*CUDA_VISIBLE_DEVICES"):
        usable_gpus()


@pytest.mark.parametrize(("gpu", "bfloat16"), [(V100, False), (A100, True)])
def test_bfloat16_needs_a_gpu_that_has_it(monkeypatch, capsys, gpu, bfloat16):
    pretend(monkeypatch, [gpu], CUDA_12, cuda="12.6")
    assert [use_bfloat16(asked, best_device()) for asked in ("auto", "bf16", "fp32")] == [bfloat16, bfloat16, False]
    assert capsys.readouterr().err.count("train.precision=bf16") == (not bfloat16)
    assert use_bfloat16("bf16", torch.device("cpu"))


@pytest.mark.parametrize(
    ("machine", "place"),
    [
        ({"gpus": [A100]}, "GPU"),
        ({"gpus": [V100], "code": CUDA_12}, "GPU"),
        ({"gpus": [(6, 0)], "code": CUDA_12}, "CPU"),
        *((machine, "CPU") for machine, _ in UNUSABLE),
    ],
)
def test_faiss_keeps_off_a_gpu_that_it_cannot_use(monkeypatch, machine, place):
    faiss, moved = pytest.importorskip("faiss"), []
    pretend(monkeypatch, **machine)
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(faiss, "index_cpu_to_gpu", lambda *given: moved.append(given[1]) or given[2], raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(neighbours, "_gpu_resources", lambda: None)
    assert neighbours.nearest(torch.tensor([[1.0, 0], [0.8, 0.6], [0, 1]]), 1).tolist() == [[1], [0], [1]]
    assert (neighbours.engine(), bool(moved)) == (f"Faiss on the {place}", place == "GPU")


def test_faiss_uses_the_ranks_own_gpu(monkeypatch):
    faiss, moved = pytest.importorskip("faiss"), []
    pretend(monkeypatch, gpus=[A100] * 4)
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 4)
    monkeypatch.setattr(faiss, "index_cpu_to_gpu", lambda *given: moved.append(given[1]) or given[2], raising=False)
    monkeypatch.setattr(neighbours, "_gpu_resources", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    neighbours.nearest(torch.eye(3), 1)
    assert moved == [3]


def train_with_an_old_driver(data, run):
    pretend(pytest.MonkeyPatch(), [A100], error=OLD_DRIVER)
    taxoscope.train("digits_tida", data, run, overrides=SHORT)


def test_the_cpu_does_train_beside_an_old_driver(digits, one_rank, tmp_path):
    with one_rank_process() as call:
        call(train_with_an_old_driver, digits, tmp_path / "run")
    assert call.said.count("too old") == 1 and losses(tmp_path / "run") == losses(one_rank)
