"""Find the unknown categories in partly labelled images, and place them in a taxonomy."""

from typing import TYPE_CHECKING, Any

from .errors import TaxoscopeError

if TYPE_CHECKING:
    from .launcher.api import discover, evaluate, load, pack, train

__version__ = "0.1.0"
__all__ = ["TaxoscopeError", "__version__", "discover", "evaluate", "load", "pack", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'taxoscope' has no attribute {name!r}")
    from .launcher import api

    return getattr(api, name)
