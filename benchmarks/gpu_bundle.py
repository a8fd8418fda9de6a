"""`make gpu-bundle`: the wheels that `make gpu-check` needs on a machine with torch and no network.

python -m benchmarks.gpu_bundle [--python 3.12] [--machine x86_64]

This runs before our dependencies are there, so it imports only the standard library.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "gpu-bundle"
MIB = 2**20
LIMIT, LIMIT_WITH_TREE = 60 * MIB, 64 * MIB
_WRITTEN = "written.txt"  # the names of the wheels that a later gathering may delete
_UNUSED = {"boto3", "matplotlib", "mlflow", "onnx", "onnxscript", "pillow-heif", "pyarrow"}  # no check imports them
# Built for the machine and its driver, so never taken from a bundle.
_ITS_OWN = {"numpy", "torch", "torchvision", "triton"}
# Accelerate, pytest, and what comes with them or with torch.
_EXPECTED = {"accelerate", "huggingface-hub", "jinja2", "packaging", "pillow", "psutil", "pygments", "pytest"}
_EXPECTED |= {"pyyaml", "safetensors", "tqdm", *_ITS_OWN}


class Refused(Exception):
    """Its message is all that the user needs."""


def needs() -> list[str]:
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [need for need in ours if _name(need) not in _UNUSED] + ["hypothesis", "psutil", "pytest", "pytest-timeout"]


def _name(text: str) -> str:
    """Of a requirement, or of the first field of a wheel's file name."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text)[0]).lower()


def _wheels(folder: Path) -> dict[str, Path]:
    return {_name(path.name.partition("-")[0]): path for path in sorted(folder.glob("*.whl"))}


def _requirements(wheel: Path) -> list[str]:
    """Without the conditional ones, which are for extras, other systems and older Pythons."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]*\.dist-info/METADATA", name))
        return re.findall(r"^Requires-Dist: ([^;\r\n]*)\r?$", archive.read(name).decode(), re.MULTILINE)


def _release(version: str) -> list[int]:
    numbers = [int(number) for number in re.findall(r"\d+(?:\.\d+)*", version)[0].split(".")]
    return numbers + [0] * (5 - len(numbers))


def _meets(version: str, need: str) -> bool:
    """Only floors and exact pins count: no bundle should replace what is merely new."""
    return all(
        _release(version) == _release(bound) if sign == "==" and not star else _release(version) >= _release(bound)
        for sign, bound, star in re.findall(r"(>=?|~=|==)\s*(\d+(?:\.\d+)*)(\.\*)?", need)
    )


def _pip(*words: object) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, words), "--no-deps"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"DS_BUILD_OPS": "0"})
    if done.returncode:
        raise Refused(f"pip {words[0]} failed under Python {sys.version.split()[0]}:\n{done.stderr.strip()[-2000:]}")


def fetch(wanted: list[str], scratch: Path, python: str, machine: str) -> None:
    """A level of dependencies at a time, since pip would fetch torch too."""
    platforms = [f"--platform=manylinux{tag}_{machine}" for tag in ("2014", *(f"_2_{n}" for n in range(17, 29)))]
    target = ["--only-binary=:all:", f"--python-version={python}", "--implementation=cp", *platforms]
    asked = set(_EXPECTED)
    while wanted := [need for need in wanted if _name(need) not in asked]:
        asked |= set(map(_name, wanted))
        if source := [need for need in wanted if _name(need) == "deepspeed"]:  # it publishes no wheel for Linux
            _pip("wheel", "--wheel-dir", scratch, *source)
        _pip("download", "--dest", scratch, *target, *(need for need in wanted if need not in source))
        wanted = [need for wheel in _wheels(scratch).values() for need in _requirements(wheel)]


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def replace(folder: Path, scratch: Path, room: int) -> int:
    """Put the wheels of `scratch` in place of those written last time. Returns the folder's size."""
    record, new = folder / _WRITTEN, _wheels(scratch)
    written = {_WRITTEN, *record.read_text().split()} if record.exists() else set()
    old = [path for path in folder.glob("*") if path.name in written]
    others = [path for path in folder.rglob("*") if path not in old]
    if twins := [path.name for path in others if path.suffix == ".whl" and _name(path.name.partition("-")[0]) in new]:
        raise Refused(f"{folder} would hold two of a package. Move away {', '.join(sorted(twins))}.")
    names = "".join(f"{path.name}\n" for path in new.values())
    if (size := _size(files := [*new.values(), *others]) + len(names)) >= room:
        largest = sorted(files, key=lambda path: -_size([path]))[:3]
        raise Refused(
            f"The bundle would take {size / MIB:.1f} MiB, and must stay under {room / MIB:.1f}. Nothing was written. "
            f"Its largest files are {', '.join(f'{path.name} ({_size([path]) / MIB:.1f})' for path in largest)}."
        )
    folder.mkdir(exist_ok=True)
    for path in old:
        path.unlink()
    record.write_text(names)
    for path in new.values():
        shutil.copy(path, folder)
    return size


def install(wanted: list[str], folder: Path, target: Path) -> list[str]:
    """Put in `target` what this interpreter lacks or has too old, and return those wheels' names."""
    wheels, chosen, missing, wanted = _wheels(folder), set(), set(), list(wanted)
    while wanted:
        name = _name(need := wanted.pop())
        present = next((found.version for found in metadata.distributions(name=name)), None)
        if present and _meets(present, need):
            continue
        if name in _ITS_OWN or name not in wheels or not _meets(wheels[name].name.split("-")[1], need):
            missing.add(f"{need} (it has {present})" if present else need)
        elif wheels[name] not in chosen:
            chosen.add(wheels[name])
            wanted += _requirements(wheels[name])
    if missing:
        remedy = "cannot supply these. Install them." if wheels else "holds no wheels. Run `make gpu-bundle` online."
        raise Refused(f"{sys.executable} lacks {', '.join(sorted(missing))}. {folder} {remedy}")
    if chosen:
        _pip("install", "--no-index", "--no-compile", "--no-cache-dir", "--target", target, *chosen)
    return sorted(wheel.name for wheel in chosen)


def main(python: str, machine: str) -> None:
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    room = min(LIMIT, LIMIT_WITH_TREE - _size(ROOT / name for name in tracked))
    with tempfile.TemporaryDirectory() as scratch:
        fetch(needs(), Path(scratch), python, machine)
        size = replace(FOLDER, Path(scratch), room)
    print(f"{FOLDER} holds {len(_wheels(FOLDER))} wheels for Python {python} on {machine}, in {size / MIB:.1f} MiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="3.12", help="the GPU machine's version of CPython")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    try:
        main(**vars(parser.parse_args()))
    except Refused as refusal:
        sys.exit(str(refusal))
