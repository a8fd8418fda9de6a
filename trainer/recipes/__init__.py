"""Recipes: YAML files of settings, each of which may extend another."""

import difflib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ...data.sources.tables import read_lines
from ...errors import TaxoscopeError
from ...methods.outside import is_import_path, require_trust
from ...records.config import Config, flatten, validate
from ...records.run import Run

MAX_BYTES, MAX_DEPTH = 2**20, 10
_OF_THE_METHOD = ("method", "description", "published", "departures")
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


def _over(below: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """An outside method takes over a recipe's data, model and schedule, but nothing that was said of its method."""
    name = str(changes.get("method.name"))
    if is_import_path(name) and name != below.get("method.name"):
        below = {key: value for key, value in below.items() if key.partition(".")[0] not in _OF_THE_METHOD}
    return below | changes


def _read(path: Path, below: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path in below:
        raise TaxoscopeError(f"{path} extends itself. Remove one `extends`.")
    content = _parse("".join(read_lines(path, MAX_BYTES)), path)
    if path == (run := Run(path.parent)).config_file and run.started:  # An earlier release may have written it.
        content = run.config().model_dump(mode="json")
    if not isinstance(content, dict):
        raise TaxoscopeError(f"{path} holds no settings. Write lines such as `extends: cifar100_tida`.")
    parents = content.pop("extends", [])
    flat: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        flat = _over(flat, _read(_locate(str(parent), path.parent), (*below, path)))
    own = dict(flatten({key: value for key, value in content.items() if value != ""}))
    return _over(flat | {"recipe": path.stem}, own)


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise TaxoscopeError(f"{text!r} is not a setting. Write KEY=VALUE, as in train.steps=100.")
    return key.strip(), _parse(value, key) if value.lstrip().startswith("[") else value.strip()


def settings_in(overrides: Overrides) -> dict[str, Any]:
    return dict(flatten(overrides) if isinstance(overrides, Mapping) else map(_override, overrides))


def load(recipe: str | Path, *overrides: Overrides, trust_code: bool = False) -> Config:
    """A recipe is its user's own word, so an outside method that it names is imported. A run's `config.json` is not."""
    flat = _read(path := _locate(str(recipe), Path()))
    if path.name == "config.json":
        require_trust(str(flat.get("method.name")), path.parent, trust_code)
    return resolve(flat, *overrides)


def resolve(flat: dict[str, Any], *overrides: Overrides) -> Config:
    """Return the settings `flat` with `overrides` over them. An outside method that they name is imported."""
    for changes in overrides:
        flat = _over(flat, settings_in(changes))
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
    return validate(nested, importing=True)


@cache
def packaged(name: str) -> Config | None:
    """The packaged recipe of that name, if any, and never a file in the current folder."""
    return load(_PACKAGED / f"{name}.yaml") if name in names() else None
