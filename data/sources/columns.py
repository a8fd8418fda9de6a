"""Which columns of a table hold the images' paths and their labels, and which rows a person has validated."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...errors import TaxoscopeError, some
from .finder import LEEWAYS, Finder
from .images import is_image_name
from .label_names import SEVERAL
from .label_tables import Table, label_cell
from .vocabulary import means_unlabelled

Row = list[str]
_PATH_WORDS = frozenset("path filepath file filename image imagename img photo picture frame".split())  # noqa: SIM905
_FOLDER_NAMES = ("relativepath", "directory", "folder")
# A column of labels has one of these names. Failing that, it has one of those words in its name.
_LABEL_NAMES = frozenset("label labels labelname class classname species scientificname breed target".split())  # noqa: SIM905
_LABEL_WORDS = frozenset("label labels class species category choice choices taxon tag tags breed common".split())  # noqa: SIM905
_GUESS_WORDS = frozenset(
    "predicted prediction predictions pred auto automatic ai ml model machine suggested guess".split()  # noqa: SIM905
)
_ABOUT_WORDS = frozenset("id index idx count confidence score probability date time url status by hierarchy".split())  # noqa: SIM905
_CHECK_WORDS = frozenset("validated verified reviewed confirmed checked approved".split())  # noqa: SIM905
_STATUS_WORDS = _CHECK_WORDS | {"status", "state", "source", "grade", "by", "method", "validation", "annotator"}
_UNVALIDATED = re.compile(
    r"\b(predict(ed|ion)|dubious|(un|not )(validated|verified|reviewed|confirmed|checked)|(needs|to) (id|review)|"
    r"pending|rejected|discarded|model|machine|computer vision|auto(matic|mated)?|mega ?detector|species ?net)\b"
)
_FINAL_WORDS = _CHECK_WORDS | {"corrected", "true", "actual", "final"}  # of a column that may overrule another
_NO_LABELS = frozenset("split set subset fold text caption prompt description".split())  # noqa: SIM905
_MARKS = dict.fromkeys(("", "0", "0.0", "false", "no", "n"), False) | dict.fromkeys(
    ("1", "1.0", "true", "yes", "y"), True
)


class ColumnNames(NamedTuple):
    """The columns that the user has named."""

    path: str | None = None
    label: str | None = None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _bare(name: str) -> str:
    return "".join(_words(name))


def names_both(names: ColumnNames, cells: list[str]) -> bool:
    """Return whether a line, in lower case, looks like a header with a column of paths and one of labels."""
    bare = {_bare(cell) for cell in cells}
    paths = {_bare(names.path)} if names.path else _PATH_WORDS | {"id"}
    return len(cells) > 1 and bool(bare & paths and bare & ({_bare(names.label)} if names.label else _LABEL_NAMES))


def _samples(table: Table, rows: Sequence[Row], columns: Iterable[int]) -> str:
    def values(column: int) -> str:
        return some([cell[:40] for cell in dict.fromkeys(row[column] for row in rows) if cell], 3) or "empty"

    return "".join(f"\n  {table.columns[column]}: {values(column)}" for column in list(columns)[:60])


def _named(table: Table, rows: Sequence[Row], name: str, flag: str) -> int:
    exact = [column for column, own in enumerate(table.columns) if own == name]
    found = exact or [column for column, own in enumerate(table.columns) if _bare(own) == _bare(name)]
    if not found:
        every = _samples(table, rows, range(len(table.columns)))
        raise TaxoscopeError(f"{flag} is {name!r}, and {table.path} has no such column. Choose one of these:{every}")
    return _single(table, found[0])


def _single(table: Table, column: int) -> int:
    if [name.casefold() for name in table.columns].count(name := table.columns[column].casefold()) > 1:
        raise TaxoscopeError(f"{table.path}: the column {name!r} stands twice. Keep one.")
    return column


class Paths(NamedTuple):
    """One way to read a table's paths, and the image that it gives each of some rows."""

    columns: tuple[int, ...]  # that of the files, after that of their folders if there is one
    leeway: int
    found: list[list[int]]

    def of(self, row: Row) -> str:
        return posixpath.join(*(row[column] for column in self.columns))

    @property
    def images(self) -> int:
        return len({images[0] for images in self.found if len(images) == 1})

    @property
    def namesakes(self) -> int:
        """How many images are named, if a name that fits several counts too."""
        return len({images[0] for images in self.found if images})


def _read_paths(columns: tuple[int, ...], rows: Sequence[Row], find: Finder) -> Paths:
    """Take the least leeway that finds at least half as many images as the most does."""
    typed = [Paths(columns, 0, []).of(row) if find.may_name_one(row[columns[-1]]) else "" for row in rows]
    readings = []
    for leeway in LEEWAYS:
        found = {path: find(path, leeway) if path else [] for path in set(typed)}
        readings.append(Paths(columns, leeway, [found[path] for path in typed]))
        if all(images or not path for path, images in found.items()):
            break
    return next(reading for reading in readings if 2 * reading.namesakes >= readings[-1].namesakes)


def choose_paths(table: Table, rows: Sequence[Row], find: Finder, name: str | None) -> Paths | None:
    """Return the column that matches most images. Of those that come near it, file names beat numbers."""
    columns = [_named(table, rows, name, "--path-column")] if name else range(len(table.columns))
    readings = [reading for column in columns if (reading := _read_paths((column,), rows, find)).namesakes]
    if not readings:
        return None

    def merit(reading: Paths) -> tuple[bool, bool, bool, bool, int]:
        words, cells = _words(table.columns[reading.columns[0]]), map(reading.of, rows)
        near = 2 * reading.namesakes >= max(other.namesakes for other in readings)
        files = any(
            is_image_name(posixpath.basename(cell)) and images
            for cell, images in zip(cells, reading.found, strict=True)
        )
        return near, files, not _PATH_WORDS.isdisjoint(words), "id" in words, reading.images

    best = max(readings, key=merit)
    rivals = [other for other in readings if merit(other) == merit(best) and other.found != best.found]
    if rivals and _bare(table.columns[best.columns[0]]) != "path":
        listed = _samples(table, rows, (reading.columns[0] for reading in (best, *rivals)))
        raise TaxoscopeError(f"Several columns of {table.path} name images. Choose one with --path-column:{listed}")
    # Another column gives the files' folders if it tells namesakes apart, or if it is named so and does no harm.
    file, unclear = _single(table, best.columns[0]), any(len(images) > 1 for images in best.found)
    for column, own in enumerate(table.columns):
        if column != file and ((named := _bare(own) in _FOLDER_NAMES) or unclear):
            within = _read_paths((column, file), rows, find)
            if within.images > best.images or (named and within.images and within.leeway < LEEWAYS[-1]):
                best = within
    return best


class Labels(NamedTuple):
    described: str
    of: Callable[[Row], str]
    columns: Sequence[int]


def _column(table: Table, rows: Sequence[Row], column: int) -> Labels:
    """An epithet is joined to its genus, since several genera may each have an `alba`."""
    name, cells = table.columns[_single(table, column)], [row[column] for row in rows if row[column]]
    genus = next((place for place, own in enumerate(table.columns) if "genus" in _words(own)), column)
    if genus != column and not {"species", "epithet", "specificepithet"}.isdisjoint(_words(name)):
        pairs = {(row[genus], row[column]) for row in rows if row[genus] and row[column].isalpha()}
        shared = len({epithet for _, epithet in pairs if not means_unlabelled(epithet)}) < len(
            [pair for pair in pairs if not means_unlabelled(pair[1])]
        )

        def binomial(row: Row) -> str:
            if row[column] in ("sp", "sp.", "spp", "spp.") or means_unlabelled(row[column]):
                return ""
            epithet = row[column].islower() or (shared and row[column].isalpha())
            return f"{row[genus]} {row[column].lower()}" if epithet and row[genus] else row[column]

        if shared or 2 * sum(re.fullmatch(r"[a-z.-]+", cell) is not None for cell in cells) > len(cells):
            return Labels(f"{table.columns[genus]!r} and {name!r}", binomial, (genus, column))
    return Labels(repr(name), lambda row: label_cell(row[column]), (column,))


def _is_flag(rows: Sequence[Row], column: int) -> bool:
    return any(row[column] for row in rows) and all(row[column].casefold() in _MARKS for row in rows)


def _one_hot(table: Table, rows: Sequence[Row], others: list[int], named: Sequence[int]) -> Labels | None:
    """Return the reading of a table that has a column of 0 and 1 for each class, if it is one.

    Where columns are `named` like labels, they must be among those, and every row must have exactly one class.
    """
    flags = [n for n in others if _is_flag(rows, n) and _CHECK_WORDS.isdisjoint(_words(table.columns[n]))]

    def classes(row: Row) -> list[str]:
        return [table.columns[column] for column in flags if _MARKS.get(row[column].casefold())]

    counts = Counter(len(classes(row)) for row in rows)
    mostly = not named and 2 * len(flags) > len(others) and 2 * counts[1] > len(rows) - counts[0]
    if len(flags) < 2 or not {*named} <= {*flags} or not (mostly or counts[1] == len(rows)):
        return None
    return Labels(f"{len(flags):,} columns of 0 and 1", lambda row: SEVERAL.join(classes(row)), flags)


def choose_labels(table: Table, rows: Sequence[Row], paths: Paths, name: str | None) -> Labels:
    if name:
        return _column(table, rows, _named(table, rows, name, "--label-column"))
    others = [column for column, own in enumerate(table.columns) if column not in paths.columns and own]
    bare = {column: _bare(table.columns[column]) for column in others}
    words = {column: set(_words(table.columns[column])) for column in others}
    ranks = len({"phylum", "order", "family", "genus"} & set(bare.values()))  # `class` may be one more.
    human = [n for n in others if words[n].isdisjoint(_GUESS_WORDS) and not (ranks > 1 and bare[n] == "class")]
    plain = [
        n for n in human if words[n].isdisjoint(_ABOUT_WORDS) and not (words[n] & _CHECK_WORDS and _is_flag(rows, n))
    ]
    filled = [column for column in plain if any(row[column] for row in rows)]
    alike_named = [n for n in filled if words[n] & _LABEL_WORDS or bare[n] in ("annotations", "objects", "taxonomy")]
    found = [column for column in filled if bare[column] == "label"]
    found = found or [column for column in filled if bare[column] in _LABEL_NAMES | {"specificepithet"}]
    if one_hot := _one_hot(table, rows, others, found):
        return one_hot
    doubtful = not found or (ranks and all(bare[column] == "class" for column in found))
    found += [n for n in alike_named if n not in found and (doubtful or words[n] & _FINAL_WORDS)]
    found = found or [column for column in plain if bare[column] == "label"]
    if len(others) == 1 and not found:
        found = [n for n in human if words[n] & _LABEL_WORDS or (n in plain and words[n].isdisjoint(_NO_LABELS))]
    readings = [_column(table, rows, column) for column in found]
    # Columns that sort the rows alike, such as a number and a name, are one choice.
    sortings = {tuple(reading.of(row) for reading in readings) for row in rows}
    alike = all(len({names[place] for names in sortings}) == len(sortings) for place in range(len(found)))
    if len(found) == 1 or (alike and len(sortings) > 1):
        return max(readings, key=lambda reading: any(map(str.isalpha, "".join(map(reading.of, rows)))))
    problem = "Several columns of {} could hold" if found else "Nothing says which column of {} holds"
    listed = dict.fromkeys(
        [*found, *(column for column in filled if words[column] & _LABEL_WORDS)] if found else others
    )
    raise TaxoscopeError(
        f"{problem.format(table.path)} the labels. Choose one with --label-column:{_samples(table, rows, listed)}"
    )


def validation(table: Table, rows: Sequence[Row], used: Sequence[int]) -> Callable[[Row], str]:
    """Return what says of a row why its label does not count, such as `status is predicted`, or else nothing.

    The `used` columns are those of the paths and the labels.
    """
    filled = [n for n in range(len(table.columns)) if n not in used and any(row[n] for row in rows)]
    words = {column: set(_words(table.columns[column])) for column in filled}
    states = [column for column in filled if words[column] & _STATUS_WORDS]
    flags = [column for column in filled if _is_flag(rows, column)]
    # A check must be true or filled in, and a flag such as `is_prediction` must be false.
    checks = [n for n in filled if words[n] & _CHECK_WORDS and (n in flags or words[n] <= _CHECK_WORDS | {"by"})]
    checks += [n for n in states if any(row[n].casefold() in _CHECK_WORDS for row in rows)]
    doubts = [n for n in flags if words[n] & {"predicted", "prediction", "auto", "automatic", "needs"}]
    telling = sorted({*states, *checks, *doubts})

    def objection(row: Row) -> str:
        for column in telling:
            mark = _MARKS.get(row[column].casefold())
            failed = mark is True if column in doubts else mark is False and column in checks
            if failed or (column in states and _UNVALIDATED.search(" ".join(_words(row[column])))):
                return f"{table.columns[column]} is {row[column] or 'empty'}"
        return ""

    return objection
