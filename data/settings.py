"""The `split` and `augment` sections of the configuration."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator

from ..settings import Section, Share

KnownList = Literal["ssb_cub", "ssb_cars", "ssb_aircraft", "ssb_herbarium19", "every_other"]
KNOWN_LISTS = {"ssb_cub": 200, "ssb_cars": 196, "ssb_aircraft": 100, "ssb_herbarium19": 683}  # their data's classes


class SplitSettings(Section):
    protocol: Literal["ossl", "gcd", "taxogcd"] = "ossl"
    """`ossl` and `taxogcd` score held-out images, and `gcd` the unlabelled training images."""
    known_classes: Annotated[int, Field(ge=1)] | Annotated[tuple[str, ...], Field(min_length=1)] | KnownList | None = (
        None
    )
    """How many of the first are known (default: half), their names, `every_other`, or a list such as `ssb_cub`."""
    label_fraction: float = Field(default=0.1, gt=0, le=1)
    """The share of the known classes' images that keep their label."""
    unlabelled: Literal["train", "test"] = "train"
    """`test` trains on the scored images without their labels, in place of the training images that keep none."""
    holdout: float = Field(default=0.2, gt=0, lt=1)
    """The share of images held out for scoring when the data has no test split."""
    taxonomy: str | None = None
    """A packaged tree or a `parent,child` table. A tree that was given to `pack` takes its place."""
    per_class: int | None = Field(default=None, ge=1)
    """Use at most this many training images of each class."""
    scored_per_class: int | None = Field(default=None, ge=1)
    """Score at most this many test or held-out images of each class."""
    tail: float = Field(default=1.0, gt=0, le=1)
    """Make a long tail: class sizes fall geometrically, and the last is this share of the first."""
    counts: Literal["awa2_lt"] | None = None
    """A packaged table of how many training and held-out images each class has."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Draws the split. The protocols fix it at 0, so that runs with different `seed` share one split."""

    @field_validator("known_classes", mode="before")
    @classmethod
    def _names_from_commas(cls, value: Any) -> Any:
        if (
            isinstance(value, str)
            and value not in get_args(KnownList)
            and ("," in value or any(c.isalpha() for c in value))
        ):
            return [name.strip() for name in value.split(",") if name.strip()]
        return [str(name) for name in value] if isinstance(value, list) else value


class AugmentSettings(Section):
    pad_crop: Share = 0.0
    """Probability that a weak view is a crop after padding by an eighth, instead of a resized crop."""
    min_area: float = Field(default=0.5, gt=0, le=1)
    """The smallest share of the image in a resized crop."""
    shift_only: bool = False
    """Instead of a resized crop, take the evaluation's square at a random place."""
    bicubic: bool = False
    """Resample bicubically instead of bilinearly."""
    flip: Share = 0.5
    """Probability of a horizontal flip."""
    distort: float = Field(default=0.0, ge=0, le=0.5)
    """Largest random rotation (radians), zoom and shift (of half the side). Suits handwriting."""
    jitter: Share = 0.0
    """Probability of colour jitter, of strengths 0.4, 0.4, 0.2 and 0.1."""
    solarise: Share = 0.0
    """Probability of solarising, at a random threshold."""
    equalise: Share = 0.0
    """Probability of histogram equalisation."""
    grey: Share = 0.0
    """Probability of removing colour."""
    blur: Share = 0.0
    """Probability of a Gaussian blur, of 0.1 to 2 pixels."""
    strong_operations: int = Field(default=2, ge=0, le=8)
    """Draws from FixMatch's 14 operations in a strong view."""
    cutout: Share = 0.5
    """Side of the strong view's grey square, as a share of the image's."""
    centre_crop: float = Field(default=1.0, gt=0, le=1)
    """The share of the shorter side that evaluation sees."""
    whole_frame: bool = False
    """Evaluation sees the whole image stretched to a square, not its centre. Training's views are cut from that."""
