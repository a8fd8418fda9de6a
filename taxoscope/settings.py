"""The base of every section of the configuration."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

Share = Annotated[float, Field(ge=0, le=1)]
_EXPONENT = re.compile(r"\d+(\.\d+)?[eE]\+?\d+")


class Section(BaseModel):
    """Typed, immutable, and closed to unknown keys. A field's docstring is its documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _read_exponents(cls, given: Any) -> Any:
        """`1e4` is a whole number too."""
        if not isinstance(given, dict):
            return given
        whole = (key for key, field in cls.model_fields.items() if field.annotation is int)
        return given | {key: float(given[key]) for key in whole if _EXPONENT.fullmatch(str(given.get(key)))}
