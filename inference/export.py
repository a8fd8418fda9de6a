"""A stored model as one ONNX file, which says how to feed it and what its answers mean."""

import hashlib
import json
import logging
import warnings
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from .. import __version__
from ..console import say
from ..errors import TaxoscopeError
from ..methods.method import TEMPERATURE, Classifier
from ..storage import replacing, require_replaceable
from .naming import is_unnamed
from .rows import Overlay
from .stored import load_categoriser


class _Probabilities(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.classifier(images)["target"]
        return (scores / TEMPERATURE).softmax(dim=1)


def _graph_checksum(model: onnx.ModelProto) -> str:
    return hashlib.sha256(model.graph.SerializeToString()).hexdigest()


def _is_unchanged_export(path: Path) -> bool:
    try:
        model = onnx.load(path, load_external_data=False)
    except DecodeError:
        return False
    notes = {note.key: note.value for note in model.metadata_props}
    return "taxoscope" in notes and notes.get("graph_sha256") == _graph_checksum(model)


def export(model_file: Path, out: Path, trust_code: bool = False, overlay: Overlay | None = None) -> None:
    if out.suffix.casefold() != ".onnx" or out.is_dir():
        raise TaxoscopeError(f"{out} is not a name for an ONNX file. Give one such as model.onnx.")
    require_replaceable(out, _is_unchanged_export, "an earlier export as it was written")
    classifier, description = load_categoriser(model_file, trust_code)
    description = description.under(overlay)
    say(f"Exporting {len(description.categories):,} categories. This takes about half a minute.")
    size = description.architecture.image_size
    preprocessing = {
        "steps": "Turn the image upright and make it RGB. Cut the central square whose side is `centre_crop` of "
        "the shorter side, resize it to `size` with antialiasing, and divide by 255. The model normalises.",
        "size": size,
        "centre_crop": description.augment.centre_crop,
        "interpolation": "bicubic" if description.augment.bicubic else "bilinear",
        "layout": "NCHW",
        "range": [0, 1],
    }
    if description.levels:
        preprocessing["black_and_white_of_deep_images"] = description.levels
    if description.augment.whole_frame:
        preprocessing["centre_crop"] = None
        preprocessing["steps"] = (
            "Turn the image upright and make it RGB. Stretch all of it to a square of `size` with antialiasing, "
            "and divide by 255. The model normalises."
        )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            _Probabilities(classifier).eval(),
            (torch.zeros(2, 3, size, size),),
            input_names=["images"],
            output_names=["probabilities"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths in them
    notes = {
        "class_names": description.categories,
        "known_classes": [name for name in dict.fromkeys(description.categories) if not is_unnamed(name)],
        "taxonomy": description.taxonomy,
        "preprocessing": preprocessing,
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in notes.items()}, taxoscope=__version__)
    model = program.model_proto
    model.metadata_props.add(key="graph_sha256", value=_graph_checksum(model))
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch:
        scratch.write_bytes(model.SerializeToString())
