"""Reads the rows of a Parquet file, a few at a time."""

import contextlib
import datetime
import json
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from jetjax.extras import require_extra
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
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                yield f"row {number}", {k: _as_json(number, k, value) for k, value in row.items()}
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"cannot be read as Parquet: {error}") from None


def _as_json(number: int, column: str, value: Any) -> Any:
    """The value as JSON Lines would have held it."""
    if value is None or isinstance(value, str | int):
        return value
    try:
        return DECODER.decode(json.dumps(value, default=_as_text))
    except UnicodeDecodeError:
        problem = f"column {column!r} holds bytes that are not text. Save the table without it"
        raise ValueError(f"row {number}: {problem}") from None


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.decode() if isinstance(value, bytes) else str(value)
