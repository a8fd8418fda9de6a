"""What a round said of each photo, and the tree in which it said so."""

from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from ...data.sources.tables import read_records
from ...errors import TaxoscopeError
from ...trainer.run import Run
from ..edits import issued_tree


class Answer(BaseModel):
    """A row of `assignments.csv`."""

    path: str
    category: str
    novel: bool
    confidence: float
    parent: str
    node: str
    # Release 1 wrote none of the rest.
    unfamiliar: bool = False
    quality: str = ""
    duplicate_of: str = ""

    @property
    def flags(self) -> list[str]:
        named = {"novel": self.novel, "unfamiliar": self.unfamiliar, "duplicate": self.duplicate_of}
        return [name for name, value in (named | {self.quality: self.quality}).items() if value]


def read_answers(run: Run) -> list[Answer]:
    """Every format gets its answers here."""
    rows = read_records(run.issued_file, ("path", "category"), tuple(Answer.model_fields))
    try:
        return [Answer.model_validate({column: cell for column, cell in row.items() if cell}) for _, row in rows]
    except ValidationError:
        raise TaxoscopeError(f"{run.issued_file} is damaged. Restore it.") from None


class Tree(NamedTuple):
    root: str
    parents: dict[str, str]

    def lineage(self, answer: Answer) -> list[str]:
        """From the top down to the category, which need not be in the tree. A root that nobody named is left out."""
        names = [answer.category]
        node = self.parents.get(answer.category, answer.parent)
        while node in self.parents:
            names.insert(0, node)
            node = self.parents[node]
        return names if self.root.rstrip("_") == "root" else [self.root, *names]


def read_tree(run: Run) -> Tree:
    tree = issued_tree(run)
    return Tree(tree.names[0], {child: parent for parent, child in tree.edges})
