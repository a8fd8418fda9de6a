"""The corrections that last from round to round: `edits.csv` for photos, and `moves.csv` for the tree."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ..data.sources.tables import read_table
from ..data.taxonomy import Taxonomy
from ..errors import TaxoscopeError
from ..records.run import Run
from ..storage import parse_json

ANCHORS = 10  # of a new category's surest photos, which become labels to hold it in place
REJECTIONS = "rejected.json"  # among a round's shards: by path, the categories that it is not in


class Edit(NamedTuple):
    path: str  # where the photo last was, for a reader
    label: str
    parent: str  # where a new label goes in a given tree
    replaced: str  # the label that the photo had otherwise. If that changes, the edit lapses.
    content: str
    rejected: str = ""  # a JSON list of the categories that it is not in


def rejected_names(edit: Edit) -> list[str]:
    try:
        names = json.loads(edit.rejected or "[]")
    except (ValueError, RecursionError):
        names = None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise TaxoscopeError(f'In edits.csv, `rejected` of {edit.path!r} is not a list such as ["heron"]. Clear it.')
    return names


def read_moves(file: Path) -> dict[str, str]:
    """The parent of each node that was moved."""
    rows = read_table(file, ("parent", "child")) if file.exists() else ()
    return {child: parent for _, (parent, child) in rows if parent and child}


def with_moves(tree: Taxonomy, moves: dict[str, str], source: Path) -> Taxonomy:
    """A parent that the tree lacks goes under its root."""
    parents = {child: parent for parent, child in tree.edges} | moves
    parents |= dict.fromkeys({*moves.values()} - {*parents, tree.names[0]}, tree.names[0])
    return Taxonomy([(parent, child) for child, parent in parents.items()], source)


def issued_tree(run: Run) -> Taxonomy:
    """From the model's header, since people edit `taxonomy.csv`."""
    try:
        with safe_open(run.model_file, "np") as model:
            header = parse_json((model.metadata() or {}).get("taxoscope", ""), run.model_file, 2)
        if "whole" in header:  # an earlier round's model
            header = parse_json(header["whole"], run.model_file, 1)
        return Taxonomy(header["taxonomy"], run.model_file)
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise TaxoscopeError(f"{run.model_file} is damaged. Restore it.") from None
