"""Every name that the manual shows is a line of `surface.txt`. One is removed only with a step in the changelog."""

import inspect
import itertools
import re
from pathlib import Path

import typer

import taxoscope
from taxoscope.inference.predictor import Predictor
from taxoscope.inference.rows import Assignment
from taxoscope.launcher.cli import app
from taxoscope.trainer import recipes

ROOT = Path(__file__).parents[2]
MANUAL = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
SHOWN = set(re.findall(r"[\w-]+", MANUAL))


def parameters(name, function):
    """What a caller relies on: each name, its position if it has one, and that it may be left out."""
    for place, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if key not in SHOWN or key == "self":
            continue
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
        yield f"argument {name} {key}{position}"
        if parameter.default is not parameter.empty:
            yield f"argument {name} {key} optional"


def surface():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        places = itertools.count()
        for parameter in command.params:
            word = parameter.opts[0] if parameter.param_type_name == "option" else f"word {next(places)}"
            if word.startswith("-") and word not in SHOWN:
                continue
            yield f"flag {name} {word}"
            if not parameter.required:
                yield f"flag {name} {word} optional"
    for name in taxoscope.__all__:
        yield f"name {name}"
        if inspect.isfunction(function := getattr(taxoscope, name)):
            yield from parameters(name, function)
    for name, method in vars(Predictor).items():
        if not name.startswith("_"):
            yield from parameters(f"predictor.{name}", method)
    yield from (f"column {name}" for name in Assignment.__annotations__)
    for name in recipes.names():
        yield f"recipe {name}"
        config = recipes.load(name)
        for key in config.flat():
            if not key.startswith(("departures", "published")):
                yield f"key {key}" + f" of {config.method.name}" * key.startswith("method.")


def test_nothing_public_is_removed_or_added_unnoticed():
    released, now = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert sorted(released - now) == [], "programs rely on these"
    assert sorted(now - released) == [], "add these to surface.txt, if they are to be supported for good"
