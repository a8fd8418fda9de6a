"""Recipes: YAML files of settings, each of which may extend another."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ...data.tables import read_lines
from ...errors import TaxoscopeError
from ..config import Config, flatten, validate

MAX_BYTES, MAX_DEPTH = 2**20, 10
_PACKAGED = Path(__file__).parent
Overrides = Mapping[str, Any] | Sequence[str]


def names() -> list[str]:
    """Files that start with an underscore are shared parts, not recipes."""
    return sorted(path.stem for path in _PACKAGED.glob("[!_]*.yaml"))


class _Loader(yaml.BaseLoader):
    """YAML would keep the last of two equal keys, and drop a whole section in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        first: dict[str, yaml.Node] = {}
        for key, _ in node.value:
            if first.setdefault(str(key.value), key) is not key:
                raise yaml.YAMLError(f"the key {key.value} stands again on line {key.start_mark.line + 1}")
        return super().construct_mapping(node, deep)


def _parse(text: str, source: object) -> Any:
    """Scalars stay text until the key's type reads them, so `1e-4` is a number and the class `007` a name."""
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.AliasEvent):
                raise TaxoscopeError(f"{source} uses a YAML alias. Write the value out, or use `extends`.")
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise TaxoscopeError(f"{source} is nested more than {MAX_DEPTH} deep. Settings need three levels.")
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise TaxoscopeError(f"{source} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None


def _locate(recipe: str, beside: Path) -> Path:
    for path in (beside / recipe, _PACKAGED / f"{recipe.casefold()}.yaml"):
        if path.is_file():
            return path.resolve()
    near = difflib.get_close_matches(recipe, names(), n=1)
    hint = f"Did you mean {near[0]}?" if near else "`taxoscope recipes` lists them."
    raise TaxoscopeError(f"{recipe} is neither a file nor a packaged recipe. {hint}")


def _read(path: Path, below: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path in below:
        raise TaxoscopeError(f"{path} extends itself. Remove one `extends`.")
    content = _parse("".join(read_lines(path, MAX_BYTES)), path)
    if not isinstance(content, dict):
        raise TaxoscopeError(f"{path} holds no settings. Write lines such as `extends: cifar100_tida`.")
    parents = content.pop("extends", [])
    flat: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        flat |= _read(_locate(str(parent), path.parent), (*below, path))
    return flat | {"recipe": path.stem} | dict(flatten({key: value for key, value in content.items() if value != ""}))


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise TaxoscopeError(f"{text!r} is not a setting. Write KEY=VALUE, as in train.steps=100.")
    return key.strip(), _parse(value, key) if value.lstrip().startswith("[") else value.strip()


def load(recipe: str | Path, *overrides: Overrides) -> Config:
    flat = _read(_locate(str(recipe), Path()))
    for changes in overrides:
        flat |= dict(flatten(changes) if isinstance(changes, Mapping) else map(_override, changes))
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, dot, name = key.partition(".")
        value = None if isinstance(value, str) and value in ("null", "~") else value
        if not dot:
            nested[key] = value
        elif isinstance(nested.get(section), dict):
            nested[section][name] = value
        else:
            nested[section] = {name: value}
    return validate(nested)
