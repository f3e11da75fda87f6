"""Reads CSV and TSV, as programs and spreadsheets save them."""

import contextlib
import csv
import io
import itertools
import logging
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from jetjax.jobs.cells import as_cells
from jetjax.jobs.json_items import DECODER
from jetjax.jobs.layouts import CHAT_FIELDS, PROMPT_FIELDS, SETTINGS

_DELIMITERS = ",;\t|"
_ROWS_JUDGED = 50
_LONGEST_CELL = 2**30
_NAME = re.compile(r"(?:[^\W\d][\w./()#%-]*(?: [\w./()#%-]+){0,3})?")  # What a column is called.

logger = logging.getLogger("jetjax")


class Header(NamedTuple):
    """A guess at how a table is written. Of two guesses, the better one compares as greater."""

    names_the_prompt: bool
    has_columns: bool
    rows_fit: bool  # Those below it have as many cells as it has.
    width: int
    delimiter: str
    rows_above: int
    cells: list[str]

    @property
    def is_convincing(self) -> bool:
        """Whether text that is not named as a table is one. Sentences have commas too."""
        regular, at_top = self.has_columns and self.rows_fit, not self.rows_above
        if self.names_the_prompt:
            return regular or (at_top and _are_names([cell.strip() for cell in self.cells]))
        return regular and at_top and _are_names(self.cells)


def find_header(start: str, prompt_fields: Collection[str]) -> Header:
    """Finds a table's header in the `start` of its file. `prompt_fields` are in lower case."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    guesses = (_guess(start, delimiter, prompt_fields) for delimiter in _DELIMITERS)
    return max(guesses, key=lambda guess: guess[:4])


def read_table(lines: Iterable[str], header: Header, name: str) -> Iterator[tuple[str, Any]]:
    """Each row that is not blank, as a dict."""
    rows = _rows(lines, header, name)
    for place, cells in itertools.islice(rows, header.rows_above):
        message = "%s %s is above the header, and is skipped: %.60r"
        logger.warning(message, name, place, " ".join(cells).strip())
    place, cells = next(rows, ("", []))
    given = [cell.strip() for cell in cells]
    names = [cell or f"column_{number}" for number, cell in enumerate(given, 1)]
    if repeated := [each for each in names if names.count(each) > 1]:
        raise ValueError(f"{place}: two columns are called {repeated[0]!r:.60}. Rename one")
    width, warned = max((n for n, cell in enumerate(given, 1) if cell), default=0), False
    # Joined files repeat their header. But a list of words, under "word", may well have that word.
    is_joined = width > 1 or "".join(given).lower() in PROMPT_FIELDS
    for place, cells in rows:
        if [cell.strip() for cell in cells] == given:
            action = "skipped" if is_joined else "read as a row"
            logger.warning("%s %s repeats the header, and is %s", name, place, action)
            if is_joined:
                continue
        if any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{place}: the row has {len(cells)} cells, and the header {width}. Name every "
                f"column, and put quotes around a cell that holds {header.delimiter!r}"
            )
        if len(cells) < width and not warned:
            warned = True
            message = "%s %s has %d of the header's %d cells. Such rows are filled with empty ones"
            logger.warning(message, name, place, len(cells), width)
        row = zip(names[:width], given, itertools.chain(cells, itertools.repeat("")), strict=False)
        yield place, as_cells({key: _value(key, cell) for key, named, cell in row if named or cell})


def _rows(lines: Iterable[str], header: Header, name: str) -> Iterator[tuple[str, list[str]]]:
    spaced = any(cell.startswith(" ") for cell in header.cells[1:])
    lines, copies = itertools.tee(lines)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    first = 1
    try:
        for cells in reader:
            if _look_like_rows(list(itertools.islice(copies, reader.line_num + 1 - first)), header):
                problem = (
                    f"line {first}: quotes join the lines up to {reader.line_num} into one row, "
                    "though each line looks like a row"
                )
                # Many programs write TSV without quoting, but they all quote CSV.
                if header.delimiter == "\t":
                    raise ValueError(
                        f"{problem}. If a quote is part of the text, double it and put quotes "
                        "around its cell. If the cell does span lines, save the table as CSV"
                    )
                logger.warning("%s %s", name, problem)
            if _filled(cells):
                yield f"line {first}", cells
            first = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {first}: a cell's quotes do not pair up ({error}). Put quotes around the "
            "whole cell, and double those inside it"
        ) from None


def _look_like_rows(lines: list[str], header: Header) -> bool:
    """Whether the lines of one row could each be a row, had two stray quotes not joined them."""
    first, *later = [line.split(header.delimiter) for line in lines if line.strip()] or [[]]
    if not later or not header.has_columns:
        return False

    def resembles_first(cells: list[str]) -> bool:
        if header.delimiter != "\t" and any(cell.startswith(" ") for cell in cells):
            return False  # A sentence has a space after its comma.
        indented = first[0] and not cells[0]
        pairs = zip(first, cells, strict=False)
        lacks_number = any(a.strip().isdecimal() and b.strip().isalpha() for a, b in pairs)
        return 1 < len(cells) <= header.width and not indented and not lacks_number

    return len(first) == header.width and all(map(resembles_first, later))


def _guess(start: str, delimiter: str, prompt_fields: Collection[str]) -> Header:
    reader = csv.reader(io.StringIO(start), delimiter=delimiter)
    rows = list(itertools.islice(filter(_filled, reader), _ROWS_JUDGED)) or [[]]

    def names_the_prompt(cells: list[str]) -> bool:
        return any(cell.strip().strip('"').lower() in prompt_fields for cell in cells)

    # A title is narrower than the header, or is not made of names.
    index = next((n for n, cells in enumerate(rows) if names_the_prompt(cells)), None)
    if index is None or any(
        _are_names(cells) and _filled(cells) >= max(_filled(rows[index]), 2)
        for cells in rows[:index]
    ):
        usual = statistics.median_low(map(_filled, rows))
        index = next(n for n, cells in enumerate(rows) if _filled(cells) >= min(usual, 2))
    cells, below = rows[index], rows[index + 1 :]
    below = below[:-1] or below  # `start` may end within the last.
    fit = bool(below) and all(len(row) == len(cells) for row in below)
    return Header(names_the_prompt(cells), len(cells) > 1, fit, len(cells), delimiter, index, cells)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _are_names(cells: list[str]) -> bool:
    return all(map(_NAME.fullmatch, cells))


def _value(column: str, cell: str) -> Any:
    """A cell is text, unless its column is a setting or a conversation."""
    if column not in SETTINGS and column not in CHAT_FIELDS:
        return cell
    if not (text := cell.strip() if column != "stop" else cell):
        return None
    if column != "stop" or text.startswith('["'):
        with contextlib.suppress(ValueError, RecursionError):
            return DECODER.decode(text.lower() if text.isalpha() and text != "NaN" else text)
    return text
