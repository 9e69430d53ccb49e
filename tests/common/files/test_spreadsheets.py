"""Files as spreadsheets save them."""

import datetime
import gzip
import pickle
import random

import openpyxl
import pytest

from stanchion.common.files.fields import count_of, number_of, text_of, truth_of
from stanchion.common.files.formats import shown
from stanchion.common.files.tables import read_table, read_texts


def column(path, read=number_of, name="a"):
    return [read(fields, name) for _, fields in read_table(path, [name])]


def saved(tmp_path, separator, *rows):
    lines = (separator.join(f'"{cell}"' for cell in row) for row in [("a", "b"), *rows])
    (path := tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
    return path


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(("group", "point"), [",.", ".,", " ,", "\u202f,", "'.", "’.", ("", ",")])
@pytest.mark.parametrize("decimals", [0, 1, 3])
def test_numbers_are_read_in_any_countrys_spelling(tmp_path, separator, group, point, decimals):
    rng = random.Random(0)
    numbers = [round(rng.choice([1, 1000]) * rng.uniform(0.2, 3), decimals) for _ in range(60)]
    marks = str.maketrans({",": group, ".": point})
    rows = [(f"{number:,.{decimals}f}".translate(marks), "x") for number in numbers]
    assert column(saved(tmp_path, separator, *rows)) == numbers


@pytest.mark.parametrize(
    ("separator", "rows", "expected"),
    [
        (";", [("718", ""), ("1.362", "")], [718, 1362]),
        (";", [("1,362", ""), ("0,718", "")], [1.362, 0.718]),
        (";", [("1.362", "0,5")], [1362]),
        (";", [("1.362", "0.5")], [1.362]),
        (";", [("1.362", "1,2"), ("0.5", "3,4")], [1.362, 0.5]),
        (";", [("1,362", "")], [1.362]),
        (",", [("1.362", "")], [1.362]),
        (",", [("1,362", "")], [1362]),
        ("\t", [("1,362", ""), ("2500", "")], [1.362, 2500]),
        (";", [("1.362", "")], "no other number in the file shows"),
        ("\t", [("1,362", "")], "no other number in the file shows"),
        (",", [("718", ""), ("1.362", "")], "no other number in the file shows"),
        (";", [("1,362", ""), ("0,5", ""), ("0.5", "")], "both decimal points and decimal commas"),
    ],
)
def test_one_mark_before_three_digits_goes_by_the_rest_of_the_file(
    tmp_path, separator, rows, expected
):
    path = saved(tmp_path, separator, *rows)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=f"a is ambiguous, since .*{expected}"):
            column(path)
    else:
        assert column(path) == expected
    assert pickle.loads(pickle.dumps(column(path, text_of))) == [row[0] for row in rows]


def test_a_count_is_whole(tmp_path):
    assert column(saved(tmp_path, ",", ("1.362", "")), count_of) == [1362]
    assert column(saved(tmp_path, ";", ("5.000", "0,5")), count_of) == [5000]
    with pytest.raises(ValueError, match="ambiguous"):
        column(saved(tmp_path, ";", ("5.000", "0.5")), count_of)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["t.txt", "t.txt.gz"])
def test_text_is_read_in_excels_encodings(tmp_path, encoding, name):
    data = ("\ufeff" * (encoding == "utf-16-be") + "a\tb\r\nZoë’s €5\t1\r\n").encode(encoding)
    (path := tmp_path / name).write_bytes(gzip.compress(data) if "gz" in name else data)
    assert column(path, text_of) == ["Zoë’s €5"]
    assert list(read_texts(path)) == ["a\tb", "Zoë’s €5\t1"]


MOON = datetime.datetime(1969, 7, 20, 20, 7, 5)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (0.71, "0%", "71%"),
        (0.12345, "0.00%", "12.35%"),
        (42, "00000", "00042"),
        (2.5, "0", "3"),
        (0.5, "#.##", ".5"),
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
        (-5, '"$"#,##0.00', "-$5.00"),
        (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
        (0, '0.0;-0.0;"none"', "none"),
        (12_200_000, '0.0,," M"', "12.2 M"),
        (12_200_000, "0.00E+00", "1.22E+07"),
        (123456789, "000-00-0000", "123-45-6789"),
        (12, 'General" kg"', "12 kg"),
        (0.25, "# ?/?", "0.25"),
        (MOON, "mmmm d, yyyy", "July 20, 1969"),
        (MOON, "[$-409]ddd dd-mmm-yy;@", "Sun 20-Jul-69"),
        (MOON, "h:mm AM/PM", "8:07 PM"),
        (MOON, "dd/mm/yyyy hh:mm:ss", "20/07/1969 20:07:05"),
        (MOON.date(), "mm-dd-yy", "1969-07-20"),
        (datetime.timedelta(hours=26, minutes=3), "[h]:mm", "26:03"),
    ],
)
def test_formats_show_what_excel_shows(value, number_format, text):
    assert shown(value, number_format) == text


def test_a_cell_is_shown_text_to_a_model_and_its_value_to_a_sum(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    for row in [["a", "b", "c"], [0.714, "Shared", 1], [0.1 + 0.2, None, "=1+1"], [], [7]]:
        book.active.append(row)
    book.active["A2"].number_format, book.active["C2"].number_format = "0%", "0.00"
    book.active.merge_cells("B2:B4")
    book.save(path)
    assert column(path, text_of) == ["71%", "0.3", "7"]
    assert column(path) == pytest.approx([0.714, 0.3, 7])
    assert column(path, text_of, "b") == ["Shared", "Shared", None]
    assert truth_of(next(read_table(path, ["c"])).fields, "c") is True
    with pytest.raises(ValueError, match="the formula in C3 has no saved value"):
        column(path, text_of, "c")
