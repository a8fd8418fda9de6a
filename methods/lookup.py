"""From `method.name` to a method's settings and its class. Built-in methods are imported as outside ones are."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, ConfigDict, SerializeAsAny

from ..errors import TaxoscopeError
from .outside import import_method, is_import_path
from .self_training.settings import SelfTrainingSettings
from .settings import DiscoverSettings, GcdSettings, MethodSettings, TidaSettings

if TYPE_CHECKING:
    from .method import Method

# Their settings stand apart from their classes, so that a recipe is checked without importing torch.
BUILT_IN: dict[str, tuple[type[MethodSettings], str]] = {
    "tida": (TidaSettings, "tida.method:Tida"),
    "gcd": (GcdSettings, "gcd.method:Gcd"),
    "discover": (DiscoverSettings, "discover.method:Discover"),
    "self_training": (SelfTrainingSettings, "self_training.method:SelfTraining"),
}


class StoredSettings(MethodSettings):
    """An outside method's, as a run recorded them. They can be shown and compared without importing its code."""

    model_config = ConfigDict(extra="allow")


def method_class(name: str) -> "type[Method]":
    return import_method(f"{__package__}.{BUILT_IN[name][1]}" if name in BUILT_IN else name)


def settings_class(name: str, importing: bool) -> type[MethodSettings]:
    if name in BUILT_IN:
        return BUILT_IN[name][0]
    if not is_import_path(name):
        raise TaxoscopeError(
            f"method.name={name} is not allowed. Use {', '.join(map(repr, BUILT_IN))}, or module:Class for your own."
        )
    return method_class(name).Settings if importing else StoredSettings


def _as_stored(given: Any) -> Any:
    return settings_class(str(given.get("name")), False).model_validate(given) if isinstance(given, Mapping) else given


AnyMethodSettings = Annotated[SerializeAsAny[MethodSettings], BeforeValidator(_as_stored)]
