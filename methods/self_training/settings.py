"""The `method` section of the `_taxoscope` recipes."""

from typing import Literal, Self

from pydantic import Field

from ...errors import TaxoscopeError
from ...settings import Share
from ..settings import CacheSettings, Setup


class SelfTrainingSettings(CacheSettings):
    name: Literal["self_training"] = "self_training"
    backbone_rate: Share = 0.1
    """The share of `train.lr` that the backbone gets."""
    novel_bonus: float = Field(default=0.0, ge=0, le=2)
    """Added to the novel categories' cosines when answering. It trades Seen for Novel."""
    rare_bonus: float = Field(default=0.0, ge=0, le=2)
    """Times the logarithm of a category's training images, is taken off its cosine when answering. For long tails."""

    def checked(self, setup: Setup) -> Self:
        if setup.batch_size // 2 < setup.ranks:
            raise TaxoscopeError(f"Half of train.batch_size is labelled. Set it to at least {2 * setup.ranks}.")
        return self
