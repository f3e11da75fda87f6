"""Tells a file's format, and reads its items one at a time, each with its line or row."""

import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from typing import Any, TextIO

from jetjax.jobs import json_items, tables
from jetjax.jobs.layouts import PROMPT_FIELDS
from jetjax.jobs.parquet import read_parquet

FORMATS = ("json", "text", "csv", "tsv", "parquet")
_BY_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **{f".{kind}": kind for kind in ("csv", "tsv", "parquet")},
}
_UNREAD_SUFFIXES = (".arrow", ".xls", ".xlsx", ".ods", ".yaml", ".zst", ".bz2", ".xz", ".zip")
NOT_JSON_SUFFIXES = (".csv", ".tsv", ".parquet", ".gz", *_UNREAD_SUFFIXES)
# Not just any bracket: a prompt may well start with "[INST]" or "{a, b}".
_JSON_START = re.compile(
    r"""\s*(\{\s*["']|\[\s*["{]|\[\s*\[\s*(\{|\d+\s*,)|[\[{]\s*$|\[\s*\]\s*$)"""
)
# Either can be a prompt, but is more likely a JSON string or a comment.
_DATA_START = re.compile(r"""\s*(".*"\s*$|//)""")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that could not be decoded become surrogates.
_CHUNK = 1 << 14
_START = 1 << 15  # Characters by which a format is told.

logger = logging.getLogger("jetjax")

type Items = Iterator[tuple[str, Any]]


def read_items(
    file: io.BufferedReader, name: str, kind: str | None, fields: Collection[str] = ()
) -> Items:
    """Reads a file of prompts. With no `kind`, its name and first bytes tell the format.

    `fields` are those that the user asked for.
    """
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    if kind is None and suffix in _UNREAD_SUFFIXES:
        raise ValueError(
            f"is a {suffix} file: save it as JSON Lines, CSV or Parquet, or pass --input-format "
            "text if each whole line is a prompt"
        )
    kind, packed = kind or _BY_SUFFIX.get(suffix), file.peek(2).startswith(b"\x1f\x8b")
    try:
        data: Any = gzip.GzipFile(fileobj=file) if packed else file
        start = data.peek(5)[:5]
        if kind == "parquet" or (kind is None and start == b"PAR1\x15"):
            yield from read_parquet(data, seekable=file.seekable() and not packed)
            return
        encoding = json.detect_encoding(start[:4])  # It knows byte-order marks and UTF-16.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        yield from _from_text(_chunks(io.TextIOWrapper(data, encoding, errors)), name, kind, fields)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"is a damaged gzip file: {error}") from None


def _from_text(
    chunks: Iterator[str], name: str, kind: str | None, fields: Collection[str]
) -> Items:
    start = ""
    while len(start.lstrip()) < _START and (chunk := next(chunks, "")):
        start += chunk
    chunks, first = itertools.chain([start], chunks), start.lstrip().partition("\n")[0]
    if kind == "json" or (kind is None and _JSON_START.match(first)):
        try:
            if first.startswith("["):
                yield from json_items.from_array(chunks)
            else:
                yield from json_items.from_lines(_filled_lines(chunks))
        except ValueError as error:
            advice = "" if kind else ". If the file is plain text, pass --input-format text"
            raise ValueError(f"{error}{advice}") from None
        return
    if kind != "text":
        header = tables.find_header(start, [field.lower() for field in fields or PROMPT_FIELDS])
        if kind is None and header.is_convincing:
            logger.warning("%s is read as a table. If it is not, pass --input-format text", name)
        if kind or header.is_convincing:
            yield from tables.read_table(_lines(chunks), header, name)
            return
    yield from ((f"line {number}", line) for number, line in _filled_lines(chunks))
    if kind is None and _DATA_START.match(first):
        message = "%s is read as plain text, so its first prompt is %.60r. See --input-format"
        logger.warning(message, name, first)


def _chunks(file: TextIO) -> Iterator[str]:
    line = 1
    try:
        while chunk := file.read(_CHUNK):
            if bad := _NOT_TEXT.search(chunk):
                raise ValueError(
                    f"line {line + chunk.count('\n', 0, bad.start())}: this is not UTF-8 or "
                    "UTF-16 text. Save the file as UTF-8"
                )
            line += chunk.count("\n")
            yield chunk
    except UnicodeError as error:
        raise ValueError(f"is damaged after line {line}: {error}") from None


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yields lines with their breaks, less the byte-order marks that joined files have inside."""
    parts = []
    for part in itertools.chain.from_iterable(map(io.StringIO, chunks)):
        parts.append(part)
        if part.endswith("\n"):
            yield "".join(parts).removeprefix("\ufeff")
            parts.clear()
    yield "".join(parts).removeprefix("\ufeff")


def _filled_lines(chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    numbered = enumerate(_lines(chunks), 1)
    return ((number, line.removesuffix("\n")) for number, line in numbered if line.strip())
