"""From a name that someone typed, on the page or in a table, to the category that it means."""

from ...data.sources.tables import tidy
from ...data.sources.vocabulary import means_unlabelled
from ...data.taxonomy import loosely
from ...errors import TaxoscopeError
from .replay import Assignments

LONGEST_NAME = 200


def checked(typed: str) -> str:
    if not (name := tidy(typed)) or len(name) > LONGEST_NAME or not name.isprintable():
        raise TaxoscopeError(f"A name needs 1 to {LONGEST_NAME} characters, on one line.")
    if means_unlabelled(name):
        raise TaxoscopeError(f"{name!r} stands for no label. Choose another name.")
    return name


def category_name(current: Assignments, typed: str) -> str:
    """Return an existing category's name if `typed` is that but for case or spacing, and otherwise a new one."""
    if (name := current.said.meant(typed)) in current.numbers:
        return name
    tree, issued, name = current.tree, current.round.tree, current.said.meant(checked(typed))
    below = [node for node in issued.names if node not in tree.index and node not in current.round.names]
    name = next((node for node in (*current.names, *tree.names, *below) if loosely(node) == loosely(name)), name)
    if name in below:
        raise TaxoscopeError(f"In the tree, {name!r} lies under another category. Choose another name.")
    if name in tree.index and name not in tree.leaves:
        raise TaxoscopeError(f"{name!r} is a group in the tree. Choose another name for a category.")
    return name
