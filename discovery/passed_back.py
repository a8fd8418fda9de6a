"""Which tables hold corrections: one that `--labels` names, and the run's own that were edited in place."""

from pathlib import Path

from ..console import warn
from ..data.sources.tables import has_columns
from ..records.publishing import last_seen
from ..records.run import Run
from .edited import is_assignments, is_doubts, read_rows


def is_edits(table: Path) -> bool:
    return has_columns(table, "path", "label", "parent", "replaced")


def is_passed_back(table: Path) -> bool:
    """Whether it is one of a run's own tables. A user's own has all of the labels, and takes the folders' place."""
    if table.is_dir() or table.suffix.casefold() in (".json", ".jsonl"):
        return False
    return is_doubts(table) or is_edits(table) or is_assignments(table)


def last_read(run: Run, table: Path) -> Path | None:
    seen = last_seen(run, table)
    return seen if seen.is_file() and has_columns(seen, "path") else None


def warn_of_unread_edits(run: Run) -> None:
    if not (table := run.assignments_file).is_file():
        return
    if not any(past.issued_file.exists() for past in run.newest_first()):
        warn(f"edits in {table} are not used, since the run's hidden file {run.issued_file.name} is missing.")
    elif not is_assignments(table):
        warn(f"edits in {table} are not used. It must have the columns path and category, and none named label.")


def edited_in_place(run: Run) -> list[Path]:
    """The run's tables in which some category is not as it was last written or read."""
    issued = [past.issued_file for past in run.newest_first() if past.issued_file.exists()]

    def differs(table: Path) -> bool:
        before = last_read(run, table) or issued[0]
        categories = {row.path: row.category for row in read_rows(before)}
        return any(categories.get(row.path) != row.category for row in read_rows(table))

    tables = [table for table in run.correctable if issued and table.is_file()]
    return [table for table in tables if (is_doubts(table) or is_assignments(table)) and differs(table)]
