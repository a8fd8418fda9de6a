"""The backbone that a run's rounds share, so that a later round neither builds it nor stores it again."""

import hashlib
import re
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..data.shards.manifest import NAME, Manifest
from ..errors import TaxoscopeError
from ..inference.stored import host_copy, leave_out_backbone, save_tensors, tensors_checksum
from ..methods.backbones.building import Architecture, Backbone
from ..methods.backbones.deferred import DeferredBackbone
from ..records.config import Config
from ..records.publishing import last_written
from ..records.rounds import DiscoveryRun
from ..storage import checksum, read_checked, write_json

FORMAT = 1
NOTE = "backbone.json"
LARGEST_REPORT = 3_000_000  # bytes, of one that an earlier round keeps


class Note(BaseModel):
    """Of the frozen backbone that was last used."""

    format: int = FORMAT
    made_for: str
    architecture: Architecture
    width: int
    weights: str = Field(pattern="^[0-9a-f]{64}$")  # their checksum, which names their file
    features: str = Field(pattern="^[0-9a-f]{16}$")  # the name of their cache
    source: str | None  # the state of the user's own files of weights


def _made_for(config: Config, bfloat16: bool) -> str:
    return hashlib.sha256(ascii((config.model, config.augment, bfloat16)).encode()).hexdigest()


def _source(config: Config) -> str | None:
    if not (place := Path(config.model.backbone)).exists():
        return None
    files = sorted(filter(Path.is_file, place.iterdir())) if place.is_dir() else [place]
    marks = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(ascii(marks).encode()).hexdigest()


def kept_backbone(run: DiscoveryRun, config: Config, bfloat16: bool) -> tuple[Backbone, str] | None:
    """With the name of its features' cache, if the run has it sound and for these very settings."""
    with suppress(FileNotFoundError, TaxoscopeError, SafetensorError):
        note = Note(**read_checked(run.shared / NOTE, Note, FORMAT))
        if note.made_for == _made_for(config, bfloat16) and _source(config) in (None, note.source):
            weights = load_file(run.shared / f"{note.weights}.safetensors")
            if tensors_checksum("", weights) == note.weights:
                return DeferredBackbone(note.architecture, note.width, weights), note.features
    return None


def keep_backbone(run: DiscoveryRun, config: Config, backbone: Backbone, features: str | None) -> None:
    """`features` names its cache, unless its last block has been taken out to be trained."""
    if isinstance(backbone, DeferredBackbone):
        return
    name = tensors_checksum("", weights := host_copy(backbone))
    run.shared.mkdir(exist_ok=True)
    save_tensors(run.shared / f"{name}.safetensors", weights)
    if features:
        note = Note(
            made_for=_made_for(config, backbone.mixed_precision),
            architecture=backbone.architecture,
            width=backbone.width,
            weights=name,
            features=features,
            source=_source(config),
        )
        write_json(run.shared / NOTE, note.model_dump(mode="json"))


def lighten_last_round(run: DiscoveryRun) -> None:
    """Take from the newest of `rounds/N` what it does not need. What a user has changed stays."""
    for past in run.earlier()[-1:]:
        with suppress(TaxoscopeError):
            if past.finished and past.started:
                _lighten(past, run)


def _lighten(past: DiscoveryRun, run: DiscoveryRun) -> None:
    for path in past.checkpoints.glob("*"):
        if path.is_dir() and not path.is_symlink() and re.fullmatch(r"step-\d+", path.name):
            shutil.rmtree(path.rename(run.staging / f"done-{path.name}"))
    report, issued = past.report_file, last_written(run.report_file)
    large = report.is_file() and report.stat().st_size > LARGEST_REPORT
    if large and issued.is_file() and checksum(report) == checksum(issued):
        report.unlink()  # `taxoscope report` makes it again
    for shared in () if past.model_file.is_symlink() else run.shared.glob("*.safetensors"):
        with suppress(TaxoscopeError):
            leave_out_backbone(past.model_file, shared)


def sweep_shared(run: DiscoveryRun) -> None:
    """Remove the tars that no round lists any more, so that a deleted photo leaves with its last round."""
    listed = set[str]()
    for past in run.newest_first():
        if (file := past.photos / NAME).exists():
            try:
                listed |= {shard.name for shard in Manifest(**read_checked(file, Manifest)).shards}
            except TaxoscopeError:
                return  # Nothing says which tars a damaged round needs.
    for tar in run.shared.glob("*.tar"):
        if re.fullmatch("[0-9a-f]{64}", tar.stem) and tar.name not in listed:
            tar.unlink()
