"""Find the unknown categories in partly labelled images, and place them in a taxonomy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import TaxoscopeError

if TYPE_CHECKING:
    from .discovery.embedding import embed
    from .discovery.estimator import CategoryDiscovery
    from .launcher.api import discover, evaluate, load, pack, train

__version__ = "0.3.0"
__all__ = [
    "CategoryDiscovery",
    "TaxoscopeError",
    "__version__",
    "discover",
    "embed",
    "evaluate",
    "load",
    "pack",
    "train",
]
_HOMES = {"CategoryDiscovery": ".discovery.estimator", "embed": ".discovery.embedding"}  # the rest are commands


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'taxoscope' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".launcher.api"), __name__), name)
