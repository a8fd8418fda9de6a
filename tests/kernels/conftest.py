import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from taxoscope.kernels import compiler, runtime


@pytest.fixture(scope="session")
def build_driver(once):
    """Compile the kernels' source against the emulator, as a library that answers like the CUDA driver."""
    if not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs g++")

    def build(name, *flags, source=None):
        def compile_into(folder):
            folder.mkdir(exist_ok=True)
            (folder / "kernels.cu").write_text(source or compiler.source())
            options = [
                "-std=c++17",
                "-O1",
                "-g",
                "-shared",
                "-fPIC",
                "-Wall",
                "-Werror",
                "-Wno-unknown-pragmas",
                *flags,
            ]
            driver = Path(__file__).parent / "emulator/driver.cpp"
            subprocess.run(["g++", *options, f"-I{folder}", driver, "-o", folder / "driver.so"], check=True)

        return once(name, compile_into) / "driver.so"

    return build


@pytest.fixture
def emulate(monkeypatch, build_driver):
    """Send the fused operators' launches to an emulated driver, and return that driver."""

    def use(path=None):
        driver = ctypes.CDLL(str(path or os.environ.get("EMULATED_DRIVER") or build_driver("driver")))
        library = runtime.Library(driver, 0, b"")
        monkeypatch.setattr(runtime, "library", lambda device: library)
        return driver

    return use


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def fused_device(request):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    request.getfixturevalue("emulate")()
    return torch.device("cpu")
