"""Finding pretrained weights, by timm name, hub id or folder, and naming them as timm does."""

import dataclasses
import re
import shlex
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from ...errors import TaxoscopeError, some
from ...storage import parse_json

HUB_SECONDS = 12
_CONFIGS = ("config.json", "open_clip_config.json")  # Of each pair, the first is used if a model has both.
_WEIGHTS = ("model.safetensors", "open_clip_model.safetensors")
_PREPROCESSOR = ("preprocessor_config.json",)
_PICKLES = (".bin", ".ckpt", ".pt", ".pth")
_SOURCES = ("url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source", "custom_load")  # of other weights
_DESCRIBING = {field.name for field in dataclasses.fields(timm.models.PretrainedCfg)}.difference(_SOURCES)
# From the transformers library's ViT and DINOv2 to timm's VisionTransformer.
_RENAMES = {
    r"^.*?(?=(?<![^.])(embeddings|encoder\.layer|layernorm|pooler|classifier)\.)": "",  # the wrappers' names
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


class Pretrained(NamedTuple):
    name: str  # timm's
    options: dict[str, Any]
    description: dict[str, Any]  # timm's `pretrained_cfg`, with the weights under `state_dict`


def files_on_hub(hub_id: str) -> set[str]:
    """In a thread, since the client's timeout covers neither DNS nor a host's many addresses."""
    answer: Future[huggingface_hub.ModelInfo] = Future()

    def ask() -> None:
        try:
            answer.set_result(huggingface_hub.HfApi().model_info(hub_id, revision="main", timeout=HUB_SECONDS))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return {file.rfilename for file in answer.result(HUB_SECONDS).siblings or ()}


def _timms_config(hub_id: str) -> dict[str, Any] | None:
    """timm knows its own models, so it downloads their weights and no config.json."""
    for name in timm.list_pretrained(hub_id.partition("/")[2].partition(".")[0] + ".*"):
        if (known := timm.models.get_pretrained_cfg(name)) and known.hf_hub_id == hub_id:
            return {"architecture": known.architecture, "pretrained_cfg": known.to_dict()}
    return None


def _weights_in(folder: Path) -> Path:
    """Whatever it is called, if it is the only one. Pickled weights are named too, so that they get their remedy."""
    for name in _WEIGHTS:
        if (folder / name).exists():
            return folder / name
    found = sorted(folder.glob("[!.]*.safetensors"))
    if len(found) > 1:
        raise TaxoscopeError(
            f"{folder} holds several files of weights: {some([file.name for file in found])}. Set model.backbone to "
            "the one that has the whole model."
        )
    if not (found := found or sorted(file for file in folder.iterdir() if file.suffix in _PICKLES)):
        raise TaxoscopeError(f"{folder} holds no model.safetensors. Set model.backbone to the model's own folder.")
    return found[0]


def _cached(hub_id: str, names: tuple[str, ...]) -> Path | None:
    found = (huggingface_hub.try_to_load_from_cache(hub_id, name) for name in names)
    return next((Path(file) for file in found if isinstance(file, str)), None)


def _locate(backbone: str) -> tuple[Path, dict[str, Any] | None]:
    """The file of weights, and its configuration unless that lies beside it."""
    if Path(backbone).exists():
        return _weights_in(Path(backbone)) if Path(backbone).is_dir() else Path(backbone), None
    hub_id: str | None = backbone.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" not in backbone:
        try:
            hub_id = getattr(timm.models.get_pretrained_cfg(backbone), "hf_hub_id", None)
        except RuntimeError:
            hub_id = None
    if not hub_id or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", hub_id) or hub_id.endswith((".safetensors", *_PICKLES)):
        raise TaxoscopeError(
            f"model.backbone={backbone} is not a folder, a hub id or a timm model with weights. Check the name."
        )
    config, weights = _cached(hub_id, _CONFIGS), _cached(hub_id, _WEIGHTS)
    if weights:  # so that a resume needs no network, and gets the same weights
        if config:
            return weights, None
        if known := _timms_config(hub_id):
            return weights, known
    try:
        listed = files_on_hub(hub_id)
        # One by one, since a snapshot needs a listing that some mirrors lack.
        # The weights come last, so that a cache with them has the rest.
        wanted = [
            next((name for name in names if name in listed), None) for names in (_PREPROCESSOR, _CONFIGS, _WEIGHTS)
        ]
        files = [huggingface_hub.hf_hub_download(hub_id, name) for name in wanted if name]
    except Exception as error:  # the hub's client has no common base for its errors
        raise TaxoscopeError(
            f"Cannot download model.backbone={backbone} ({type(error).__name__}). On a machine that reaches the "
            f"internet, run `hf download {hub_id} --local-dir FOLDER`, and set model.backbone=FOLDER."
        ) from None
    if not wanted[-1]:
        raise TaxoscopeError(
            f"{hub_id} has no model.safetensors. Run `hf download {hub_id} --local-dir FOLDER`, and set "
            "model.backbone=FOLDER to learn how to convert its weights."
        )
    return Path(files[-1]), None


def _from_transformers(config: dict[str, Any], preprocessing: dict[str, Any], stored: dict[str, Tensor]) -> Pretrained:
    weights = {}
    for name, tensor in stored.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(("embeddings.mask_token", "pooler.", "classifier.")):
            weights[name] = tensor
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    options = {
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": len(weights["blocks.0.mlp.fc1.weight"]) / config["hidden_size"],
        "init_values": config.get("layerscale_value"),
    }
    statistics = {
        "mean": preprocessing.get("image_mean", IMAGENET_DEFAULT_MEAN),
        "std": preprocessing.get("image_std", IMAGENET_DEFAULT_STD),
    }
    return Pretrained("vit_base_patch16_224", options, {"state_dict": weights, "num_classes": 0, **statistics})


def _from_timm(config: dict[str, Any], weights: dict[str, Tensor]) -> Pretrained:
    """Older versions of timm wrote the whole description at the top level."""
    given = {key: value for key, value in (config.get("pretrained_cfg") or config).items() if key in _DESCRIBING}
    statistics = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    heads = {"classifier": "head", "num_classes": 1000}  # timm then drops a head that the description does not name
    description = {**statistics, **heads, **given, "state_dict": weights}
    description |= {key: description[key] * 3 for key in statistics if len(description[key]) == 1}  # of grey images
    return Pretrained(config["architecture"], config.get("model_args") or {}, description)


def _as_timms(config: dict[str, Any]) -> dict[str, Any]:
    """Return timm's configuration for an OpenCLIP model whose image tower is timm's, and otherwise the given one."""
    tower, preprocessing = config.get("model_cfg", {}).get("vision_cfg", {}), config.get("preprocess_cfg", {})
    if not tower.get("timm_model_name"):
        return config
    pool = tower.get("timm_pool")
    return {
        "architecture": tower["timm_model_name"].partition(".")[0],
        "model_args": {"global_pool": pool} if pool in ("avg", "map", "token") else {},
        "mean": preprocessing.get("mean", OPENAI_CLIP_MEAN),
        "std": preprocessing.get("std", OPENAI_CLIP_STD),
    }


def _load(file: Path) -> dict[str, Tensor]:
    if file.suffix in _PICKLES:
        code = "import sys, timm, safetensors.torch as s; w = timm.models.load_state_dict(sys.argv[1]); "
        code += "s.save_file({k: v.contiguous().clone() for k, v in w.items()}, sys.argv[2])"
        command = shlex.join(["python", "-c", code, str(file), str(file.with_name(_WEIGHTS[0]))])
        raise TaxoscopeError(
            f"{file} holds pickled weights, which Taxoscope does not open, since a pickle can run code. If you trust "
            f"it, convert it to safetensors, and set model.backbone to its folder:\n  {command}"
        )
    try:
        return load_file(file)
    except SafetensorError as error:
        raise TaxoscopeError(
            f"{file} is not a sound safetensors file ({error}). Fetch it again, or set model.backbone to the model's "
            "folder."
        ) from None


def find(backbone: str) -> Pretrained:
    file, config = _locate(backbone)
    configs = [file.with_name(name) for name in _CONFIGS]
    weights, beside = _load(file), next(filter(Path.is_file, configs), configs[0])
    if config is None and not beside.is_file():
        raise TaxoscopeError(
            f"{file} has no config.json in its folder, to say which network it is. Copy the model's own there or, "
            'for one of timm, write one such as {"architecture": "resnet50", "mean": [...], "std": [...]}.'
        )
    config = _as_timms(config or parse_json(beside.read_bytes(), beside))
    if "architecture" in config:
        if "/" not in backbone and not Path(backbone).exists():  # Two of timm's networks may share one file of weights.
            config = config | {"architecture": backbone.partition(".")[0]}
        if not timm.is_model(str(config["architecture"])):
            raise TaxoscopeError(f"{beside} names {config['architecture']}, which timm does not have. Upgrade timm.")
        return _from_timm(config, weights)
    if config.get("model_type") in ("vit", "dinov2") and not config.get("use_swiglu_ffn"):
        file = file.with_name(_PREPROCESSOR[0])
        try:
            return _from_transformers(config, parse_json(file.read_bytes(), file) if file.exists() else {}, weights)
        except KeyError as error:
            raise TaxoscopeError(f"model.backbone={backbone} lacks {error}. Fetch the whole model again.") from None
    raise TaxoscopeError(
        f"model.backbone={backbone} is not a timm model, a ViT or a DINOv2. Use its twin under huggingface.co/timm."
    )
