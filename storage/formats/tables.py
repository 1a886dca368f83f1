"""CSV files, read as people save them and written so that a spreadsheet runs nothing."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..errors import UsageError
from ..files import replacing

MAX_TABLE_BYTES = 256 * 2**20
CASE_HEADINGS = ("case", "caseid", "casename", "id", "name", "imageid", "subject", "subjectid")
SPLIT_HEADINGS = ("split", "set", "subset", "partition")
_TITLE_ROWS = 50

AddRows = Callable[[Iterable[Mapping[str, object]]], None]


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    """By the caller's column names; empty where the file has no such cell."""
    others: dict[str, str]
    """Filled cells of other columns, by their heading."""


def read_table(path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str]) -> list[Row]:
    """Read the rows under the first line that has the `required` headings.

    `columns` gives each column's accepted headings, best first, in lower case without punctuation.
    """
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise UsageError(f"{path} is larger than {MAX_TABLE_BYTES >> 20} MB. Split it into several files.")
        text = path.read_text("utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for _, header in zip(range(_TITLE_ROWS), reader, strict=False):
                keys = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
                found = {name: next((k for k in known if k in keys), None) for name, known in columns.items()}
                if all(found[name] for name in required):
                    if repeated := [key for key in found.values() if key and keys.count(key) > 1]:
                        raise UsageError(f"{path} has two columns headed '{repeated[0]}'. Remove one.")
                    places = {name: keys.index(key) if key else -1 for name, key in found.items()}
                    filled = (cells for cells in reader if "".join(cells).strip() and cells != header)
                    return [_row(reader.line_num, cells, header, places) for cells in filled]
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (OSError, csv.Error) as error:
        raise UsageError(f"{path} cannot be read as a table ({error}). Save it again as CSV.") from None
    raise UsageError(f"{path} has no header row that names {' and '.join(map(repr, required))}. Add one.")


def _row(line: int, cells: list[str], header: list[str], places: dict[str, int]) -> Row:
    values = {n: cell.strip() for n, cell in enumerate(cells) if cell.strip()}
    headings = dict(enumerate(header))
    return Row(
        line,
        {name: values.get(place, "") for name, place in places.items()},
        {headings.get(n) or f"column {n + 1}": value for n, value in values.items() if n not in places.values()},
    )


def write_table(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]], private: bool = False
) -> None:
    with table_writer(path, columns, private) as add_rows:
        add_rows(rows)


@contextmanager
def table_writer(path: Path, columns: Sequence[str], private: bool = False) -> Iterator[AddRows]:
    """Give a function that adds rows. The file appears when the block ends; if `private`, for its owner alone."""
    with (
        replacing(path, private=private) as temporary,
        temporary.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        yield _start_table(file, columns)


def replace_rows(path: Path, columns: Sequence[str], key: str, rows: Sequence[Mapping[str, object]]) -> None:
    """In a table that `write_table` wrote, put `rows` in place of those whose first cell is `key`, or at the end.

    The other rows keep their text, under these `columns`.
    """
    text = path.read_bytes().decode("utf-8-sig", "replace") if path.exists() else ""
    others = [[row.get(column) or "" for column in columns] for row in csv.DictReader(io.StringIO(text, newline=""))]
    place = next((n for n, cells in enumerate(others) if cells[0] == _as_text(key)), len(others))
    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        add_rows, as_they_are = _start_table(file, columns), csv.writer(file).writerows
        as_they_are(others[:place])
        add_rows(rows)
        as_they_are(cells for cells in others[place:] if cells[0] != _as_text(key))


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """The bytes that `write_table` would write."""
    _start_table(text := io.StringIO(), columns)(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _start_table(file: TextIO, columns: Sequence[str]) -> AddRows:
    writer = csv.writer(file)
    writer.writerow(columns)
    return lambda rows: writer.writerows([_as_text(row.get(column, "")) for column in columns] for row in rows)


def _as_text(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
