import datetime
import gzip
import json
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from stanchion.common.files import tables
from stanchion.common.files.fields import number_of, text_of, texts_of, truth_of
from stanchion.common.files.tables import read_table

ROWS = [
    {"question": 'Is "a, b; c"\nfine?', "answers": ["it's", "ü, 1"], "correct": True},
    {"question": "NA", "answers": ["007"], "correct": False},
]


def read(path):
    rows = [record.fields for record in read_table(path, ["question"])]
    return [
        {
            "question": text_of(r, "question"),
            "answers": texts_of(r, "answers"),
            "correct": truth_of(r, "correct"),
        }
        for r in rows
    ]


WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path),
    "t.CSV": lambda f, p: f.to_csv(p, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "t.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "t.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "array.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "wrapped.json": lambda _, path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "t.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.parquet.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.to_parquet())),
    "t.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, name):
    WRITERS[name](pd.DataFrame(ROWS), tmp_path / name)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "My quiz, week 3\n\n Question ;ANSWERS;Correct;;\n;;;;\nWhy, then?;1972;Yes;;\n\n",
        '"Quiz" of week 3\nquestion;answers;correct\nWhy, then?;1972;1\n',
        "```csv\nquestion;answers;correct\nWhy,\xa0then?;1972;y\n```\n",
        "sep=|\rquestion|answers|correct\rWhy, then?|1972|TRUE\rquestion|answers|correct\r",
        'question, answers, correct, note\n"Why, then?", "[""1972""]", 1.0\n',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (path := tmp_path / "t.csv").write_text(text, newline="")
    assert read(path) == [{"question": "Why, then?", "answers": ["1972"], "correct": True}]


def test_a_single_column_keeps_its_commas(tmp_path):
    (path := tmp_path / "t.txt").write_text('question\nIs 1,000 big?\n"Yes, or no?"\n')
    assert [row["question"] for row in read(path)] == ["Is 1,000 big?", "Yes, or no?"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.doc", b"", "must end in one of"),
        ("t.csv", b"prompt\nWhy?\n", "none of the first 50 rows is a header with question"),
        ("t.csv", b"question\n", "there are no rows"),
        ("t.csv", b"id,question\n1,Why, then?\n", "line 2 has 3 cells and the header 2"),
        ("t.csv", b'id,question\n1,"Why?\n2,How?\n', "line 2 has a quote that is not closed"),
        ("t.csv", b"question,question\na,b\n", "'question' appears twice"),
        ("t.jsonl", b'{"question": "caf\xe9"}', "not UTF-8"),
        ("t.jsonl", b'{"prompt": 1}\n', "no row has question; found prompt"),
        ("t.jsonl", b'{"question": 1}\n\n{"quest', "line 3 is not valid JSON"),
        ("t.json", b'["Why?"]', "row 1 must be a JSON object, got str"),
        ("t.json", b"[" * 100_000, "damaged"),
        ("t.jsonl.gz", gzip.compress(b'{"question": 1}\n')[:-9], "damaged"),
        ("t.xlsx", b"question\n", "damaged or is not .xlsx"),
        ("t.parquet", b"question\nWhy?\n", "[Pp]arquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read(tmp_path / name)


def test_an_endless_line_is_refused(tmp_path):
    (path := tmp_path / "t.jsonl.gz").write_bytes(
        gzip.compress(b"a" * (tables.MAX_LINE_CHARACTERS + 1))
    )
    with pytest.raises(ValueError, match="line 1 is over"):
        read(path)


def test_the_sheet_with_the_columns_is_read_and_two_are_ambiguous(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    book.active.append(["Notes"])
    sheet = book.create_sheet("Quiz")
    sheet.append(["question", "answers"])
    sheet.append(["When?", 1972.0])
    book.save(path)
    assert read(path)[0]["answers"] == ["1972"]
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ValueError, match="the sheets 'Quiz', 'Quiz Copy' all have question"):
        read(path)


def test_composed_and_decomposed_accents_are_one_text():
    assert text_of({"a": "Zoe\u0308"}, "a") == "Zo\xeb"


def test_number_cells():
    cells = {
        "127,39": 127.39,
        "0,125": 0.125,
        "1,5E+3": 1500,
        "1,234,567.5": 1234567.5,
        "N/A": None,
    }
    assert {cell: number_of({"a": cell}, "a") for cell in cells} == cells
    with pytest.raises(ValueError, match="a is ambiguous: write 1,234 with"):
        number_of({"a": "1,234"}, "a")


def test_list_cells():
    assert texts_of({"a": {"text": np.array(["x", "y"]), "answer_start": [1, 2]}}, "a") == [
        "x",
        "y",
    ]
    assert texts_of({"a": float("nan")}, "a") is None
    for unclear in [str(np.array(["x", "y"])), '["x", "y]']:
        with pytest.raises(ValueError, match="a must be a list such as"):
            texts_of({"a": unclear}, "a")


@pytest.mark.parametrize("text", ["[citation needed]", "{x}", "[0, 1]", "[x, y]", "{1, 2}", "[3]"])
def test_brackets_alone_make_no_list(text):
    assert texts_of({"answers": text}, "answers") == [text]


def test_quotes_typed_as_part_of_the_text(tmp_path):
    (path := tmp_path / "t.tsv").write_text('question\tanswers\n"Hamlet" is by?\t[0, 1)\nWhy?\tb\n')
    assert [(row["question"], row["answers"]) for row in read(path)] == [
        ('"Hamlet" is by?', ["[0, 1)"]),
        ("Why?", ["b"]),
    ]


def test_dates_and_gaps_in_lists():
    cell = [datetime.datetime(1969, 7, 20), float("nan"), None]
    assert texts_of({"a": cell}, "a") == ["1969-07-20", "", ""]


def test_a_workbook_with_a_torn_sheet_is_named(tmp_path):
    WRITERS["t.xlsx"](pd.DataFrame(ROWS), tmp_path / "whole.xlsx")
    with ZipFile(tmp_path / "whole.xlsx") as whole, ZipFile(tmp_path / "t.xlsx", "w") as torn:
        for name in whole.namelist():
            torn.writestr(name, whole.read(name)[: -200 if "sheet1" in name else None])
    with pytest.raises(ValueError, match=r"t\.xlsx: the file is damaged"):
        read(tmp_path / "t.xlsx")
