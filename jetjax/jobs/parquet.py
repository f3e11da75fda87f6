"""Reads the rows of a Parquet file, a few at a time."""

import contextlib
import datetime
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from jetjax.extras import require_extra
from jetjax.jobs.cells import as_cells
from jetjax.jobs.json_items import DECODER

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 20  # Without a buffer, pyarrow reads each column of a row group whole.


def read_parquet(file: IO[bytes], *, seekable: bool) -> Iterator[tuple[str, Any]]:
    require_extra("parquet", "pyarrow", "is a Parquet file, which")
    import pyarrow
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        if not seekable:  # The table of contents is at the end.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            for number, row in enumerate(
                itertools.chain.from_iterable(map(arrow_rows, batches)), 1
            ):
                try:
                    values = {key: _as_json(key, value) for key, value in as_python(row).items()}
                except ValueError as error:
                    raise ValueError(f"row {number}: {error}") from None
                yield f"row {number}", as_cells(values)
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"cannot be read as Parquet: {error}") from None


def arrow_rows(table: Any) -> Iterator[dict[str, Any]]:
    """Yields each row of a pyarrow table or batch, as a dict of pyarrow's scalars."""
    names = table.schema.names
    return (dict(zip(names, row, strict=True)) for row in zip(*table.columns, strict=True))


def as_python(row: dict[str, Any]) -> dict[str, Any]:
    """Converts a row from `arrow_rows`. An error names the column that Python cannot represent."""
    values = {}
    for column, scalar in row.items():
        try:
            values[column] = scalar.as_py()
        except (OverflowError, ValueError) as error:
            raise ValueError(
                f"column {column!r} holds a {scalar.type} that Python cannot represent ({error}). "
                "Check the column's unit, or save the table without it"
            ) from None
    return values


def _as_json(column: str, value: Any) -> Any:
    """The value as JSON Lines would have held it."""
    if value is None or isinstance(value, str | int):
        return value
    try:
        return DECODER.decode(json.dumps(value, default=_as_text))
    except UnicodeDecodeError:
        problem = f"column {column!r} holds bytes that are not text. Save the table without it"
        raise ValueError(problem) from None


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.decode() if isinstance(value, bytes) else str(value)
