"""The reader behind configs/digits.yaml."""

import re
import runpy
from pathlib import Path

import pytest

reader = runpy.run_path(Path(__file__).parents[2] / "configs/jobs/labelled_csv.py")

HEADER = "size,mass,kind\n"
BODY = "1.5,1200,été\n-2,30,b\n3.25,4,été\n4,5,b\n5,6,été\n6,7,b\n"
CLEAN = HEADER + BODY
FEATURES = [[1.5, 1200], [-2, 30], [3.25, 4], [4, 5], [5, 6], [6, 7]]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "t.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return reader["read_table"](path, **options)

    return read


def each_line(text, change):
    return "".join(f"{change(n, line)}\n" for n, line in enumerate(text.splitlines()))


SAVED_AS = {
    "clean": CLEAN,
    "no header": BODY,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no bom": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "dos end of file": CLEAN.encode("cp1252") + b"\x1a",
    "spaces and a quoted comma": CLEAN.replace(",", " ").replace("size", '"size, cm"'),
    "spaces": CLEAN.replace(",", "   "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "odd minus and digits": CLEAN.replace("-2", "(2)").replace("30", "\uff13\uff10"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title and notes": f"Survey 2024,,\n\n{HEADER},,\n{BODY}\nSource: us\n",
    "repeated header": CLEAN.replace("4,5", HEADER + "4,5"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "label spelling": CLEAN.replace("30,b", "30, B."),
    "label first": each_line(CLEAN, lambda n, line: re.sub("(.*),(.*)", r"\2,\1", line)),
    "pandas index": each_line(CLEAN, lambda n, line: f"{n - 1 if n else ''},{line}"),
    "pandas names": "0,1,2\n" + BODY,
    "r row names": each_line(CLEAN, lambda n, line: f'"{n}",{line}' if n else line),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_same_table(read, form):
    table = read(SAVED_AS[form])
    assert table.features.tolist() == FEATURES
    assert [table.classes[index] for index in table.labels] == ["été", "b"] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("label", ["\x1b[1mbold", "a\x02b", "кот", "बिल्ली", "แมว"])
def test_labels_in_any_script_or_with_control_characters_are_text(read, label, encoding):
    assert label in read(CLEAN.replace("été", label).encode(encoding)).classes


def test_columns_can_be_chosen_and_the_choices_are_reported(read):
    text = each_line(CLEAN, lambda n, line: line + (",fine" if n else ",remarks"))
    with pytest.raises(reader["BadTable"], match="is the label kind or remarks"):
        read(text)
    table = read(text.replace("7,b", "7,c"), label="Kind", ignore=[1])
    assert table.features.tolist() == [row[1:] for row in FEATURES]
    assert table.notes == [
        "predicting 'kind'",
        "leaving out 'size'",
        "leaving out 'remarks'",
        "only one row each has the label 'c'; a typo?",
    ]


def test_an_ambiguous_comma_is_not_guessed(read):
    text = "a;label\n" + "1,234;x\n5,678;y\n" * 3
    with pytest.raises(reader["BadTable"], match=r":2: is the comma in 1,234 a decimal mark"):
        read(text)
    assert read(text, decimal=",").features[0, 0] == 1.234
    assert read(text, decimal=".").features[0, 0] == 1234


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows of numbers"),
        (CLEAN.replace("30", "n/a"), ":3: mass has no value"),
        (CLEAN.replace("30", "3O"), ":3: mass is '3O', not a number"),
        (CLEAN.replace("30", "1e999"), ":3: mass is '1e999', not a finite number"),
        (CLEAN.replace("30,b", "30,"), ":3: kind has no label"),
        (CLEAN.replace("30,b", "30,1,b"), ":3: 4 values, not 3"),
        (CLEAN + "17,1252,Total\n", ":8: this looks like a row of totals"),
        (CLEAN.replace("été", "b"), "kind has 1 different values"),
        (CLEAN.encode("utf-16")[:-1], "not text in a known encoding"),
        (CLEAN.replace("30", "3\0"), "not text in a known encoding"),
        (b"PK\x03\x04", "save the table as CSV"),
    ],
)
def test_a_bad_file_is_explained(read, content, message):
    with pytest.raises(reader["BadTable"], match=message):
        read(content)
