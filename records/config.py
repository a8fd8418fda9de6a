"""Every setting of a run. Importing this does not import torch."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationError

from ..data.settings import AugmentSettings, SplitSettings
from ..errors import TaxoscopeError
from ..methods.lookup import AnyMethodSettings, settings_class
from ..methods.settings import DiscoverSettings, ModelSettings, TidaSettings
from ..settings import Section

Precision = Literal["auto", "bf16", "fp32"]
FINETUNE_STEPS = 300  # of `discover`, where `method.finetune` asks for training and `train.steps` does not say how long
_SYNONYMS = {"learning_rate": "lr", "epochs": "steps", "last_block_only": "train_blocks"}


class TrainSettings(Section):
    steps: int = Field(default=204_800, ge=0)
    """Total steps. The warm-up and the cosine scale to it. Only `discover` takes 0, and then trains nothing."""
    batch_size: int = Field(default=256, ge=1, le=2**20)
    """The global batch. TIDA adds as many labelled images. Elsewhere half are labelled, or a quarter in `discover`."""
    optimizer: Literal["sgd", "adamw", "lars"] = "sgd"
    """The update rule. The rates of the packaged recipes are for `sgd`, so set `lr` and `min_lr` with any other."""
    lr: float = Field(default=0.5, gt=0)
    """The peak learning rate."""
    min_lr: float = Field(default=0.001, ge=0)
    """The rate at the last step, and where a warm-up starts. It is never above `lr`."""
    warmup: float = Field(default=0.05, ge=0, lt=1)
    """The share of the steps over which the rate rises."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """Of SGD and LARS, and the first beta of AdamW, whose second is 0.999."""
    weight_decay: float = Field(default=1e-4, ge=0)
    """SGD and LARS add this share of a weight to its gradient. AdamW takes it, times the rate, off the weight."""
    decay_vectors: bool = True
    """Whether biases and normalisation weights decay too."""
    clip_norm: float | None = Field(default=None, gt=0)
    """The largest norm of the whole gradient, after the mean over ranks. A longer one is scaled down to it."""
    precision: Precision = "auto"
    """Of the backbone. `auto` is `bf16` where the hardware has it. Weights, heads and losses are float32."""
    zero_stage: int = Field(default=0, ge=0, le=2)
    """DeepSpeed's ZeRO stage. 1 shards the optimiser's state, and 2 the reduced gradient too. 0 is the fastest."""


class CheckpointSettings(Section):
    every: PositiveInt = 1024
    """Steps between checkpoints."""
    minutes: float = Field(default=30, gt=0)
    """Save sooner if this long has passed."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay."""
    activations: bool = False
    """Compute the backbone's activations again in the backward pass. It saves memory, and changes no result."""


class LogSettings(Section):
    every: PositiveInt = 50
    """Steps between lines of `metrics.jsonl`. The last step is always logged."""
    evaluate_every: int = Field(default=10_240, ge=0)
    """Steps between scores, which are only watched. 0 scores at the end alone."""


class TrackingSettings(Section):
    enabled: bool = True
    """Send the run to MLflow."""
    uri: str | None = None
    """Default: `MLFLOW_TRACKING_URI`, else `mlflow.db` in the run folder's parent."""
    experiment: str = Field(default="taxoscope", min_length=1)
    """The MLflow experiment."""


class Published(Section):
    source: str
    setting: str  # the data and backbone that the figures are for
    all: float
    seen: float
    novel: float


class Config(Section):
    recipe: str = "custom"
    """The name that the run is reported under."""
    description: str = ""
    """One line for `taxoscope recipes`."""
    published: Published | None = None
    """The paper's figures for this recipe."""
    departures: dict[str, str] = Field(default={})
    """How the recipe differs from its paper."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Initial weights, sample order, views and mixup follow from it."""
    classes: Annotated[int, Field(ge=1, le=10**6)] | Literal["auto"] | None = None
    """The number of categories, known and novel, or `auto`. Default: as many as fully labelled data has."""
    split: SplitSettings = SplitSettings()
    augment: AugmentSettings = AugmentSettings()
    model: ModelSettings = ModelSettings()
    method: AnyMethodSettings = TidaSettings()
    train: TrainSettings = TrainSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    tracking: TrackingSettings = TrackingSettings()

    @property
    def class_count(self) -> int:
        """`classes`, once the data or a clustering has settled it."""
        assert isinstance(self.classes, int)
        return self.classes

    def flat(self) -> dict[str, Any]:
        return dict(flatten(self.model_dump(mode="json")))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def may_change(key: str) -> bool:
    """Whether a resume may change `key`: it says how a run is carried out or described, not what it learns."""
    free = ("checkpoint", "log", "tracking", "recipe", "description", "published", "departures")
    return key in ("train.zero_stage", "train.precision") or key.partition(".")[0] in free


def with_value(config: Config, key: str, value: object) -> Config:
    section, name = key.split(".")
    return config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})


def with_steps(config: Config, steps: int) -> Config:
    return with_value(config, "train.steps", steps)


def _settled(config: Config) -> Config:
    if config.train.steps:
        return config
    if not isinstance(config.method, DiscoverSettings):
        raise TaxoscopeError("train.steps=0 is not allowed. It should be greater than 0.")
    return with_steps(config, FINETUNE_STEPS) if config.method.finetune else config


def validate(nested: Mapping[str, Any], importing: bool = False) -> Config:
    """With `importing`, an outside method's code is imported, so that its settings have their types and defaults."""
    section, place = nested.get("method"), ["method"]
    kind = type(Config().method)
    try:
        if isinstance(section, Mapping):
            section = {"name": Config().method.name, **section}
            kind = settings_class(str(section["name"]), importing)
            nested = {**nested, "method": kind.model_validate(section)}
        place = []
        return _settled(Config.model_validate(nested))
    except ValidationError as failure:
        error = failure.errors()[0]
    place += map(str, error["loc"])
    keys = [key for key in Config().flat() if not key.startswith("method.")]
    keys += [
        *(f"method.{name}" for name in kind.model_fields),
        *(f"published.{name}" for name in Published.model_fields),
    ]
    if error["type"] == "missing":
        raise TaxoscopeError(f"{'.'.join(place)} has no default. Set it.")
    if error["type"] == "extra_forbidden":
        key, _ = next(flatten({".".join(place): error["input"]}), (".".join(place), None))
        if "accum" in key:
            raise TaxoscopeError(
                f"Unknown key {key}: gradient accumulation would change the losses, which span the whole batch. "
                "Use more ranks, or lower train.batch_size."
            )
        meant = _SYNONYMS.get(key.rpartition(".")[2], key)
        near = [name for name in keys if name.endswith(f".{meant}")]
        near = near or difflib.get_close_matches(key, [*keys, "extends"])
        hint = f"Did you mean {near[0]}?" if near else "`taxoscope recipes NAME` prints every key."
        raise TaxoscopeError(f"Unknown key {key}. {hint}")
    key = ".".join(place[:2] if ".".join(place[:2]) in keys else place[:1])
    if error["type"] in ("model_type", "model_attributes_type"):
        example = "method.name" if key == "method" else next(name for name in keys if name.startswith(f"{key}."))
        raise TaxoscopeError(f"{key} is a section. Set a key in it, such as {example}.")
    if key == "classes":
        raise TaxoscopeError(f"classes={error['input']} is not allowed. Give a number from 1 to a million, or auto.")
    raise TaxoscopeError(f"{key}={error['input']} is not allowed. {error['msg'].replace('Input', 'It', 1)}.")
