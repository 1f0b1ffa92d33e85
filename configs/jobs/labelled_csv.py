"""Reads a table of numeric features and one label column, as people and spreadsheets save it."""

import contextlib
import csv
import io
import math
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
DOS_EOF = "\x1a"
# chardet takes a file with a few control characters for binary. Zeros stay, as they show UTF-16.
CONTROL_BYTES = re.compile(rb"[\x01-\x08\x0b\x0c\x0e-\x1f]")
SAMPLE_SIZE = 1 << 14  # characters from which the delimiter is told
WORDS = re.compile(r'"[^"]*"|[^-\t\n;|,. 0-9"]+')
LABEL_NAMES = ("label", "target", "class", "digit", "species", "y")
ROW_NUMBER_NAMES = ("", "id", "index", "unnamed: 0")
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")
NUMBER_LIKE = re.compile(r"[-+]?[.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?")
NUMBER_WITH_MARK = {
    ".": re.compile(r"[-+]?([0-9]*|[1-9][0-9]{0,2}(,[0-9]{3})+)(\.[0-9]*)?([eE][-+]?[0-9]+)?"),
    ",": re.compile(r"[-+]?([0-9]*|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]*)?([eE][-+]?[0-9]+)?"),
}
# Full-width forms, and the typographic minus.
PLAIN_CHARACTERS = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}
DIGIT_GROUP_GAP = re.compile(r"(?<=[0-9])[\s'\u2019](?=[0-9]{3}(?![0-9]))")


class BadTable(ValueError):
    """The message names the file, the line and what to do."""


class Table(NamedTuple):
    features: NDArray[np.float64]  # rows by columns
    labels: NDArray[np.int64]  # indices into classes
    classes: list[str]
    notes: Sequence[str] = ()  # the choices that were made, for the user to check


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(
    path: Path,
    label: str | int | None = None,
    ignore: Sequence[str | int] = (),
    decimal: str | None = None,
) -> Table:
    """Columns are given by name, or by number from 1."""
    header, rows = split_header(path, split_rows(path, read_text(path)))
    width = len(rows[0].cells)
    names = header or [f"column {number}" for number in range(1, width + 1)]

    skipped = {find_column(path, names, column) for column in ignore}
    skipped |= {i for i in range(width) if not any(row.cells[i] for row in rows)}
    if fold(names[0]) in ROW_NUMBER_NAMES and len({row.cells[0] for row in rows}) == len(rows):
        skipped.add(0)  # row numbers give away the label of a sorted file
    kept = [i for i in range(width) if i not in skipped]
    if len(kept) < 2:
        raise BadTable(f"{path}: expected columns of features and a column of labels")
    textual = [i for i in kept if not any(is_number(row.cells[i]) for row in rows)]
    if label is None:
        named = [i for name in LABEL_NAMES for i in kept if fold(names[i]) == name]
        if not named and len(textual) > 1:
            candidates = " or ".join(names[i] for i in textual)
            raise BadTable(f"{path}: is the label {candidates}? Say with --set args.label=NAME")
        label_column = (named or textual or kept[::-1])[0]
    else:
        label_column = find_column(path, names, label)
    columns = [i for i in kept if i != label_column and i not in textual]
    if not columns:
        raise BadTable(f"{path}: no column of numbers is left to learn from")

    classes, labels = read_labels(path, rows, label_column, names[label_column])
    notes = [f"predicting {names[label_column]!r}"]
    notes += [
        f"leaving out {name!r}" for i, name in enumerate(names) if i not in (*columns, label_column)
    ]
    if rare := [classes[i] for i in np.flatnonzero(np.bincount(labels) == 1)]:
        notes.append(f"only one row each has the label {', '.join(map(repr, rare))}; a typo?")
    mark = decimal or find_decimal_mark(path, rows, columns)
    features = [[read_number(path, row, i, names[i], mark) for i in columns] for row in rows]
    return Table(np.array(features), labels, classes, notes)


def read_text(path: Path) -> str:
    import chardet

    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadTable(f"{path}: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise BadTable(f"{path}: this is a workbook or an archive; save the table as CSV")
    # Not charset-normalizer, which takes some short UTF-8 tables for Windows-1252.
    masked = CONTROL_BYTES.sub(b"\x7f", data)
    found = chardet.detect(masked, include_encodings=ENCODINGS, max_bytes=sys.maxsize)
    with contextlib.suppress(UnicodeDecodeError):
        if found["encoding"] and "\0" not in (text := data.decode(found["encoding"])):
            return text.replace("\ufeff", "").replace("\u200b", "").removesuffix(DOS_EOF)
    raise BadTable(f"{path}: this is not text in a known encoding; save it as CSV in UTF-8")


def split_rows(path: Path, text: str) -> list[Row]:
    """The rows that are not blank."""
    import clevercsv  # here, as it takes 0.15 s and the built-in digits do not need it

    text = io.StringIO(text, None).read()  # with every line ending as a newline
    # Words are masked: their symbols, and delimiters within quotes, mislead the sniffer.
    dialect = clevercsv.Sniffer().sniff(WORDS.sub("x", text[:SAMPLE_SIZE]), list("\t;|,"))
    delimiter = (dialect and dialect.delimiter) or " "
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise BadTable(f"{path}:{reader.line_num}: {error}; is a quote left open?") from None
    return [row for row in rows if any(row.cells)]


def split_header(path: Path, rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
    """Drops titles above the table and notes below it, and evens out trailing delimiters.

    Not left to `pandas.read_csv`, which fails on a `sep=` line or on metadata above the table.
    """

    def filled(row: Row) -> list[str]:
        return [cell for cell in row.cells if cell]

    def is_data(row: Row) -> bool:
        cells = filled(row)
        return len(cells) > 1 and sum(map(is_number, cells)) * 2 >= len(cells)

    def used_width(row: Row) -> int:
        return max(i for i, cell in enumerate(row.cells) if cell) + 1

    data = [i for i, row in enumerate(rows) if is_data(row)]
    if not data:
        raise BadTable(f"{path}: found no rows of numbers; each needs features and a label")
    width = Counter(used_width(rows[i]) for i in data).most_common(1)[0][0]
    first = next(i for i in data if used_width(rows[i]) * 2 > width)
    header = None
    if [cell for cell in filled(rows[first]) if is_number(cell)] == [
        str(n) for n in range(max(sum(map(is_number, rows[first].cells)), 3))
    ]:
        header, first = rows[first].cells, first + 1  # pandas names columns 0, 1, 2 and so on
    elif above := [row for row in rows[:first] if used_width(row) >= max(width - 1, 2)]:
        header = above[-1].cells
        width = max(width, used_width(above[-1]))
    if header is not None:
        header = [""] * (width - len(header)) + header[:width]  # R leaves its row names unnamed

    last = len(rows)
    while (
        last > first and used_width(rows[last - 1]) == 1 and not is_number(rows[last - 1].cells[0])
    ):
        last -= 1
    body = [
        row
        for row in rows[first:last]
        if row.cells[:width] != header and not (row.cells[0][:1] == "#" and not is_data(row))
    ]
    for row in body:
        if len(row.cells) < width or used_width(row) > width:
            raise BadTable(
                f"{path}:{row.line}: {used_width(row)} values, not {width} like the rest"
            )
        if row is body[-1] and {"total", "total:", "sum"} & set(map(fold, row.cells)):
            raise BadTable(f"{path}:{row.line}: this looks like a row of totals; remove it")
    if len(body) < 5:
        raise BadTable(f"{path}: {len(body)} rows are too few to train and test on")
    return header, [Row(row.line, row.cells[:width]) for row in body]


def find_column(path: Path, names: list[str], column: str | int) -> int:
    if isinstance(column, int):
        matches = [column - 1] if 1 <= column <= len(names) else []
    else:
        matches = [i for i, name in enumerate(names) if fold(name) == fold(column)]
    if len(matches) != 1:
        how_many = "more than one" if matches else "no"
        raise BadTable(f"{path}: {how_many} column {column!r} among {', '.join(names)}")
    return matches[0]


def read_labels(
    path: Path, rows: list[Row], column: int, name: str
) -> tuple[list[str], NDArray[np.int64]]:
    labels = []
    for row in rows:
        label = fold(row.cells[column])
        if label in MISSING:
            raise BadTable(f"{path}:{row.line}: {name} has no label; fill it in or remove the row")
        # "3.0" is the class "3", and "yes." the class "yes".
        labels.append(re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", label).removesuffix("."))
    classes, indices = np.unique(labels, return_inverse=True)
    if not 2 <= len(classes) <= len(rows) / 2:
        raise BadTable(
            f"{path}: {name} has {len(classes)} different values in {len(rows)} rows, so it cannot"
            " be the class; name the right column with --set args.label=NAME"
        )
    return classes.tolist(), indices.astype(np.int64)


def find_decimal_mark(path: Path, rows: list[Row], columns: list[int]) -> str:
    """The mark of the first number that can be read in only one way."""
    ambiguity = None
    for row in rows:
        for cell in (tidy_number(row.cells[column]) for column in columns):
            marks = [mark for mark, form in NUMBER_WITH_MARK.items() if form.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and "," in cell:
                ambiguity = (
                    ambiguity or f"{path}:{row.line}: is the comma in {cell} a decimal mark?"
                )
    if ambiguity:
        raise BadTable(f"{ambiguity} Say which mark the file uses: --set args.decimal=, or =.")
    return "."


def read_number(path: Path, row: Row, column: int, name: str, mark: str) -> float:
    cell = row.cells[column]
    text = tidy_number(cell)
    if is_number(text) and NUMBER_WITH_MARK[mark].fullmatch(text):
        value = float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        if math.isfinite(value):
            return value
    if fold(cell) in MISSING:
        problem = "has no value; fill it in, remove the row"
    elif is_number(text):
        problem = f"is {cell!r}, not a finite number with the decimal mark {mark!r}; correct it"
    else:
        problem = f"is {cell[:40]!r}, not a number; correct it"
    raise BadTable(
        f"{path}:{row.line}: {name} {problem}, or leave the column out with"
        f" --set 'args.ignore=[{column + 1}]'"
    )


def tidy_number(cell: str) -> str:
    """In ASCII, with any minus sign first, and with no spaces or apostrophes between digits."""
    cell = DIGIT_GROUP_GAP.sub("", cell.translate(PLAIN_CHARACTERS))
    if cell.endswith(("-", ")")):
        return re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell)  # accountants' (5) and 5-
    return cell


def is_number(cell: str) -> bool:
    return NUMBER_LIKE.fullmatch(tidy_number(cell)) is not None


def fold(text: str) -> str:
    """For comparing names and labels, whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
