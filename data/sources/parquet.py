"""Hugging Face's image sets in Parquet: a column of images as `{bytes, path}`, and perhaps a column of labels."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from ...errors import TaxoscopeError, some
from .samples import Measure, Remarks, Sample, label_of

_ROWS = 32  # of images in memory at a time


@contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[Any]:
    try:
        yield pyarrow.parquet.ParquetFile(file, buffer_size=2**22, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise TaxoscopeError(f"Cannot read {name}: {str(error).strip().rstrip('.')}. Fetch it again.") from None


def _image_column(schema: Any, name: str) -> str:
    columns = [field.name for field in schema if pyarrow.types.is_struct(field.type) and "bytes" in field.type.names]
    if not columns:
        raise TaxoscopeError(
            f"{name} has no column of images, only {some(schema.names, 10)}. Give the Parquet files of a Hugging Face "
            "image set or, if these describe tars, the tars."
        )
    return str(next((column for column in columns if column in ("image", "img")), columns[0]))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of the numbers in each `ClassLabel` column."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("names") and column in schema.names
        }
    return {}


def _label_column(columns: list[str], named: list[str], name: str) -> str | None:
    if usual := [column for column in ("label", "labels", "fine_label") if column in columns]:
        return usual[0]
    if len(named) > 1:
        raise TaxoscopeError(f"{name} has several columns of labels: {some(named)}. Choose one with --label-key.")
    return named[0] if named else None


def _values(table: Any, column: str) -> Iterator[Any]:
    """Yield one column's values. Of a field such as `image.path`, the rest of its column is not read."""
    for batch in table.iter_batches(_ROWS, columns=[column], use_threads=False):
        for value in batch.column(0).to_pylist():
            yield value[column.rpartition(".")[2]] if isinstance(value, dict) and "." in column else value


def _named(value: object, names: list[str]) -> str | None:
    if not (names and isinstance(value, int) and value != -1):
        return label_of(value)
    if not 0 <= value < len(names):
        raise ValueError(f"its label is {value}, and the file names {len(names)} classes")
    return label_of(names[value])


def parquet_samples(file: BinaryIO, name: str, label_key: str | None, remarks: Remarks) -> Iterator[Sample]:
    """Yield a sample for each row, and fill in `remarks`. No image is read."""
    with _opened(file, name) as table:
        schema, gaps = table.schema_arrow, [None] * table.metadata.num_rows
        images, names = _image_column(schema, name), _class_names(schema)
        remarks.fields = set(schema.names) - {images}
        column = label_key or _label_column(schema.names, list(names), name) or ""
        remarks.classes = [label for own in names.get(column, []) if (label := label_of(own))]
        paths = _values(table, f"{images}.path") if "path" in schema.field(images).type.names else gaps
        labels = _values(table, column) if column in remarks.fields else gaps
        stem = name.rpartition("/")[2].rpartition(".")[0]
        for row, (path, value) in enumerate(zip(paths, labels, strict=True)):
            try:
                label, problem = _named(value, names.get(column, [])), ""
            except ValueError as error:
                label, problem = None, str(error)
            yield Sample(path or f"{stem}/{row:06d}", label, row, Measure(problem=problem))


def parquet_images(file: BinaryIO, name: str) -> Iterator[tuple[int, bytes]]:
    """Yield each row's number and image. A row that only names a file has no bytes, and that file is not opened."""
    with _opened(file, name) as table:
        for row, content in enumerate(_values(table, f"{_image_column(table.schema_arrow, name)}.bytes")):
            yield row, content or b""
