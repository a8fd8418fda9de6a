"""Filling in a page. Jinja escapes every name, and the scripts set text and never markup."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

_SHARED = Path(__file__).parent


def render(name: str, scripts: Sequence[str], folder: Path = _SHARED, **values: object) -> str:
    """Files are looked for in `folder`, and then among the report's. The page may run its `scripts` and no other."""
    loader = jinja2.FileSystemLoader([folder, _SHARED])
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"count": "{:,}".format, "percent": lambda share: f"{min(share, 0.99):.0%}"}
    script = "".join(loader.get_source(templates, file)[0] for file in scripts)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return templates.get_template(name).render(script=Markup(script), script_hash=script_hash, **values)
