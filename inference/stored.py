"""`model.safetensors`: the final weights, with all that is needed to use them in the file's header."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from ..data.settings import AugmentSettings
from ..data.taxonomy import Taxonomy
from ..errors import Failed, TaxoscopeError
from ..methods.backbones.building import Architecture, Backbone
from ..methods.lookup import AnyMethodSettings, method_class
from ..methods.method import Categories, Classifier
from ..methods.outside import is_import_path, require_trust
from ..storage import SHARED, find_shared, parse_json, replacing, require_utf8, usual_permissions
from .rows import Overlay

FORMAT = 1
LEAN = 2  # the format of an earlier round's model, whose backbone is among the files that its run shares
BACKBONE = "backbone."
_UNSUMMED = "0" * 64  # stands in the header for the checksum, while that is computed
_REMAKE = "Copy it again, or remove it and run the run's command again, which writes it anew."
_RESTORE = "Use the version of its code that the run was trained with."


class Description(BaseModel):
    format: int = FORMAT
    architecture: Architecture
    tail_blocks: NonNegativeInt  # that were cut off the backbone to learn, or 0 if it is whole
    method: AnyMethodSettings
    classes: int
    known: list[str]  # the names of the first categories
    decoded_side: int
    augment: AugmentSettings
    batch_size: int
    bfloat16: bool
    tree: list[tuple[str, str]] | None = None  # the known leaves and every internal node
    quality_limits: dict[str, float] | None = None  # that suited the run's own photos, if it looked at them
    levels: dict[str, tuple[float, float]] | None = None  # of its deep images. Without them, types have usual ranges.
    categories: list[str] = []  # the known ones, then the new. This and the next are filled in after training.
    taxonomy: list[tuple[str, str]] = []  # given or learned, with every category in it

    def under(self, overlay: Overlay | None) -> "Description":
        """Return this description with the names and the tree that a person has given since."""
        changes = {"categories": list(overlay.categories), "taxonomy": list(overlay.taxonomy)} if overlay else {}
        return self.model_copy(update=changes)

    def build(self, source: Path, trust_code: bool) -> Classifier:
        """With random weights. `source` is where this description was found."""
        require_trust(self.method.name, source, trust_code)
        kind, tree = method_class(self.method.name), Taxonomy(self.tree) if self.tree else None
        try:
            settings = kind.Settings.model_validate(self.method.model_dump())
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise TaxoscopeError(
                f"{self.method.name} no longer takes the method.{key} of {source}. {_RESTORE}"
            ) from None
        backbone = Backbone(self.architecture).cut(self.tail_blocks)
        return kind.Classifier(backbone, settings, Categories(self.classes, self.known, tree)).eval()


def _upgraded(content: dict[str, Any], tensors: Iterable[str]) -> dict[str, Any]:
    """Releases 1 and 2 cut off one block or none, and only the names of a built-in method's tensors say which."""
    if "tail_blocks" in content or not isinstance(method := content.get("method"), dict):
        return content
    if is_import_path(str(method.get("name"))):
        return content | {"tail_blocks": 0}
    method = {key: value for key, value in method.items() if key != "last_block_only"}
    return content | {"method": method, "tail_blocks": int(any("last.block." in name for name in tensors))}


def read_description(content: dict[str, Any], source: Path, tensors: Iterable[str]) -> Description:
    """`tensors` are the names of the model's weights."""
    try:
        return Description(**_upgraded(content, tensors))
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise TaxoscopeError(f"{source} is damaged at {place!r}. Restore it.") from None


def tensors_checksum(header: str, tensors: Mapping[str, torch.Tensor]) -> str:
    total = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(repr((name, str(tensor.dtype), tuple(tensor.shape))).encode())
        total.update(tensor.flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def save_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    try:
        with replacing(path) as scratch, usual_permissions(scratch):
            save_file(tensors, scratch, metadata)
    except SafetensorError as error:
        raise Failed(
            f"Cannot write {path}: {error}. Checkpoints are intact. Free some space, and run the same command again."
        ) from None


def host_copy(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    state = module.state_dict()
    return {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state.items()}


def save_model(path: Path, classifier: Classifier, description: Description) -> None:
    tensors, header = host_copy(classifier), f'{{"sha256":"{_UNSUMMED}",{description.model_dump_json()[1:]}'
    save_tensors(path, tensors, {"taxoscope": header.replace(_UNSUMMED, tensors_checksum(header, tensors), 1)})


def _open(path: Path, remedy: str = _REMAKE) -> tuple[str, dict[str, torch.Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("taxoscope", ""), load_file(path)
    except SafetensorError as error:
        raise TaxoscopeError(f"{path} is damaged ({error}). {remedy}") from None


def _verify(name: object, header: str, tensors: Mapping[str, torch.Tensor], remedy: str = _REMAKE) -> dict[str, Any]:
    content = parse_json(header, name, FORMAT, remedy)
    stored = str(content.get("sha256", ""))  # It is optional.
    if stored and stored != tensors_checksum(header.replace(stored, _UNSUMMED, 1), tensors):
        raise TaxoscopeError(f"{name} is damaged: it does not match its checksum. {remedy}")
    return content


def _read(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    header, tensors = _open(path)
    if (lean := parse_json(header, path, LEAN, _REMAKE))["format"] != LEAN:
        return _verify(path, header, tensors), tensors
    if not (shared := find_shared(path.resolve().parent, Path(str(lean.get("backbone"))).name)):
        raise TaxoscopeError(
            f"{path} is an earlier round's model, whose backbone is kept in the folder {SHARED} of its run. Use it "
            "where it was in rounds/, and copy a run whole, hidden files included."
        )
    tensors |= {BACKBONE + name: tensor for name, tensor in _open(shared, "Restore it.")[1].items()}
    return _verify(f"{path} or {shared}", str(lean.get("whole")), tensors, "Restore them."), tensors


def leave_out_backbone(path: Path, shared: Path) -> None:
    """If the model is whole and as it was written, and the file `shared` has the very same backbone."""
    (header, tensors), (_, weights) = _open(path), _open(shared)
    own = {name.removeprefix(BACKBONE): tensors[name] for name in tensors if name.startswith(BACKBONE)}
    if own.keys() == weights.keys() and all(torch.equal(own[name], weights[name]) for name in own):
        _verify(path, header, tensors)
        lean = {"format": LEAN, "backbone": shared.name, "whole": header}
        rest = {name: tensor.clone() for name, tensor in tensors.items() if not name.startswith(BACKBONE)}
        save_tensors(path, rest, {"taxoscope": json.dumps(lean)})


def load_model(path: Path, trust_code: bool = False) -> tuple[Classifier, Description]:
    require_utf8(path)
    content, tensors = _read(path)
    description = read_description(content, path, tensors)
    classifier = description.build(path, trust_code)
    try:
        classifier.load_state_dict(tensors)
    except RuntimeError as error:
        remedy = _RESTORE if is_import_path(description.method.name) else _REMAKE
        problem = str(error).splitlines()[1].strip()[:200]
        raise TaxoscopeError(f"{path} does not fit its model: {problem} {remedy}") from None
    return classifier, description


def load_categoriser(path: Path, trust_code: bool = False) -> tuple[Classifier, Description]:
    """A model whose categories mean something."""
    classifier, description = load_model(path, trust_code)
    if not classifier.discovers:
        raise TaxoscopeError(f"{path} is an ablation that trains no categories. Use `taxoscope eval`.")
    return classifier, description
