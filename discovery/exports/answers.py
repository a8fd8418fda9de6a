"""What a round said of each photo, and the tree in which it said so."""

from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from ...console import say
from ...data.shards import Shards
from ...data.sources.tables import read_records
from ...data.taxonomy import Taxonomy
from ...errors import TaxoscopeError
from ...records.run import Run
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


def _as_tree(tree: Taxonomy) -> Tree:
    return Tree(tree.names[0], {child: parent for parent, child in tree.edges})


def read_tree(run: Run) -> Tree:
    return _as_tree(issued_tree(run))


def with_corrections(run: Run, shards: Shards, answers: list[Answer]) -> tuple[list[Answer], Tree]:
    """As the review page shows them."""
    from ..review.ledger import corrected, read_edits
    from ..review.round import read_round

    sorting = corrected(run, round := read_round(run, shards, edits := read_edits(run)), edits)
    if sorting.pending:
        say(f"Including {sorting.pending:,} corrections that no round has used yet.")
    shown = []
    for answer, image in zip(answers, sorted(range(len(answers)), key=round.paths.__getitem__), strict=True):
        name, labelled = sorting.names[number := sorting.category[image]], bool(sorting.labelled[image])
        changes = {"category": name, "parent": sorting.parent(name), "novel": sorting.is_unnamed(number)}
        changes |= {
            "confidence": float(f"{sorting.confidence[image]:.4f}"),
            "unfamiliar": answer.unfamiliar and not labelled,
        }
        shown.append(
            answer.model_copy(update=changes | ({"node": name} if labelled or name != answer.category else {}))
        )
    return shown, _as_tree(sorting.tree)
