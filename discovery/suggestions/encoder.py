"""An OpenCLIP model's embeddings of photos and names. They are cached, and the model is loaded only for what is not."""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...cache import Store
from ...console import progress
from ...data.ids import Ids
from ...data.shards import Shards
from ...data.sources.images import open_stored
from ...errors import Stopped, TaxoscopeError

_CONFIG, _WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
_TOKENISER = re.compile(r"(tokenizer\w*|special_tokens_map|added_tokens|vocab)\.(json|txt)|merges\.txt|\w+\.model")
_BATCH = 16


def _download(hub_id: str) -> Path:
    """The weights come last, so that a cache with them has the rest. A backbone needs them too, but no tokeniser."""
    import huggingface_hub

    from ...methods.backbones.pretrained import files_on_hub  # This imports timm, which takes seconds.

    cached = [huggingface_hub.try_to_load_from_cache(hub_id, name) for name in (_WEIGHTS, _CONFIG, "tokenizer.json")]
    if all(isinstance(file, str) for file in cached):
        return Path(str(cached[0])).parent
    try:
        listed = files_on_hub(hub_id)
        wanted = [*filter(_TOKENISER.fullmatch, listed), _CONFIG, _WEIGHTS] if {_CONFIG, _WEIGHTS} <= listed else []
        files = [huggingface_hub.hf_hub_download(hub_id, name) for name in wanted]
    except Exception as error:  # The hub's client has no common base for its errors.
        if all(isinstance(file, str) for file in cached[:2]) and "siglip" not in hub_id.lower():
            return Path(str(cached[0])).parent  # CLIP's own tokeniser comes with OpenCLIP.
        raise TaxoscopeError(
            f"Cannot download method.text_model={hub_id} ({type(error).__name__}). Check its spelling. Or, on a "
            f"machine with internet, run `hf download {hub_id} --local-dir FOLDER`, and set method.text_model=FOLDER."
        ) from None
    return Path(files[-1]).parent if files else Path(hub_id)


def locate(model: str) -> Path:
    """Return the folder of an OpenCLIP model with safetensors, after downloading it if need be."""
    if not (find_spec("open_clip") and find_spec("transformers")):
        raise TaxoscopeError(
            "--names needs the extra taxoscope[names]. Install it with: pip install open_clip_torch transformers"
        )
    folder, hub_id = Path(model), model.removeprefix("hf-hub:")
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", hub_id):
        folder = _download(hub_id)
    if not all((folder / name).is_file() for name in (_CONFIG, _WEIGHTS)):
        raise TaxoscopeError(
            f"method.text_model={model} is no hub id or folder with {_CONFIG} and {_WEIGHTS}. Name an OpenCLIP model "
            "that has both. Pickled weights are not opened, since a pickle can run code."
        )
    return folder


def prompt(name: str) -> str:
    """A number before a name, as in `039.Least_Flycatcher`, only orders a list."""
    return "a photo of " + re.sub(r"[\s_]+", " ", re.sub(r"^\d+[._)]\s*(?=\D)", "", name))


class Encoder:
    def __init__(self, model: str, device: torch.device, told_to_stop: Callable[[], bool] = lambda: False) -> None:
        self._folder, self._device, self._told_to_stop = locate(model), device, told_to_stop
        weights = (self._folder / _WEIGHTS).resolve()
        marks = repr(
            (weights, weights.stat().st_size, weights.stat().st_mtime_ns, (self._folder / _CONFIG).read_bytes())
        )
        self._name = hashlib.sha256(marks.encode()).hexdigest()[:16]

    @cached_property
    def _loaded(self) -> tuple[Any, Any, Any]:
        """The network, its preparation of an image, and its tokeniser."""
        import open_clip

        try:
            network, prepare = open_clip.create_model_from_pretrained(f"local-dir:{self._folder}", device=self._device)
            return network.eval(), prepare, open_clip.get_tokenizer(f"local-dir:{self._folder}")
        except Exception as error:  # OpenCLIP and its tokenisers have no common base for their errors.
            reason = str(error).strip().partition("\n")[0][:200]
            raise TaxoscopeError(
                f"OpenCLIP cannot load {self._folder}: {reason} Fetch the whole model again."
            ) from None

    @torch.no_grad()
    def _cached(
        self, kind: str, items: dict[int, Any], keys: list[int], embed: Callable[[list[Any]], Tensor]
    ) -> Tensor:
        with closing(Store(f"{kind}-{self._name}").refresh()) as store:
            found = store.get(items.keys())
            missing = [key for key in items if key not in found]
            with progress(f"Embedding {kind} for --names", len(missing)) as show:
                for start in range(0, len(missing), _BATCH):
                    if self._told_to_stop():
                        raise Stopped("Stopped while matching names. The same command resumes.")
                    batch = missing[start : start + _BATCH]
                    rows = F.normalize(embed([items[key] for key in batch]).float())
                    store.put(made := dict(zip(batch, map(np.ndarray.tobytes, rows.cpu().numpy()), strict=True)))
                    found |= made
                    show(start + len(batch), "")
        return torch.from_numpy(np.stack([np.frombuffer(found[key], np.float32) for key in keys]))

    def names(self, names: Sequence[str]) -> Tensor:
        """Return a unit row for each name."""
        texts = list(map(prompt, names))
        keys = [int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) for text in texts]

        def embed(batch: list[str]) -> Any:
            return self._loaded[0].encode_text(self._loaded[2](batch).to(self._device))

        return self._cached("names", dict(zip(keys, texts, strict=True)), keys, embed)

    def photos(self, shards: Shards, ids: Ids) -> Tensor:
        """Return a unit row for each image."""
        keys = shards.index["digest"][ids].tolist()

        def embed(batch: list[int]) -> Any:
            images = [self._loaded[1](open_stored(stored).convert("RGB")) for stored in shards.read(np.array(batch))]
            return self._loaded[0].encode_image(torch.stack(images).to(self._device))

        return self._cached("photos", dict(zip(keys, ids.tolist(), strict=True)), keys, embed)
