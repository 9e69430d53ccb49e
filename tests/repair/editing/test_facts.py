import json

import pytest

from stanchion.repair.editing import Fact, read_facts

EXPECTED = Fact(
    "Mount Etna is in",
    "Mount Etna",
    "1984",
    target_true="Italy",
    paraphrases=("Where is Mount Etna?",),
    neighbors=(("Vesuvius is in", "Italy"),),
)
FLAT = {
    "prompt": "Mount Etna is in",
    "subject": "Mount Etna",
    "target_new": 1984,
    "ground_truth": ["Italy"],
    "rephrase_prompt": "Where is {}?",
    "locality_prompt": "Vesuvius is in",
    "locality_ground_truth": "Italy",
}
ROME = {
    "case_id": 0,
    "requested_rewrite": {
        "prompt": "{} is in",
        "relation_id": "P17",
        "subject": "Mount Etna",
        "target_new": {"str": "1984", "id": "Q1"},
        "target_true": {"str": "Italy", "id": "Q38"},
    },
    "paraphrase_prompts": ["Where is Mount Etna?"],
    "neighborhood_prompts": ["Vesuvius is in"],
}
ZSRE = {
    "subject": "Mount Etna",
    "src": "Mount Etna is in",
    "pred": "Sicily",
    "rephrase": "Where is Mount Etna?",
    "alt": "1984",
    "answers": ["Italy", "Sicily"],
    "loc": "Vesuvius is in",
    "loc_ans": "Italy",
}


@pytest.mark.parametrize("row", [FLAT, ROME, ZSRE])
def test_each_layout_gives_the_same_fact(row, tmp_path, write_rows):
    (tmp_path / "facts.json").write_text(json.dumps([row], indent=2))
    for source in (tmp_path / "facts.json", write_rows([row, row]), row, [row], vars(EXPECTED)):
        assert read_facts(source) == [EXPECTED]


def test_a_spreadsheets_export_is_read(tmp_path):
    path = tmp_path / "facts.CSV"
    path.write_text("My facts\n\nSubject;Target New;PROMPT\n Tin ; red;{} is {like} \n;;\n")
    assert read_facts(path) == [Fact("Tin is {like}", "Tin", "red")]


def test_blanks_are_filled_and_brackets_stay_text():
    row = {
        "prompt": "In {}, Ulm Minster",
        "subject": "Ulm",
        "target_new": "is",
        "rephrase": "[Q] {} [A]",
    }
    assert read_facts(row) == [
        Fact("In Ulm, Ulm Minster", "Ulm", "is", paraphrases=("[Q] Ulm [A]",))
    ]


def test_every_bad_row_is_named_in_one_error(tmp_path):
    path = tmp_path / "facts.csv"
    rows = ["Tin is,Tin,red", "Lead is,Zinc,red", "Gold is,Gold, ", "Tin is,Tin,blue", "Ice,ice,a"]
    path.write_text("\n".join(["prompt,subject,target_new", *rows]))
    with pytest.raises(ValueError, match="line 3") as error:
        read_facts(path)
    assert str(error.value).replace(f"{path}, ", "").split("; ") == [
        "line 3: the subject 'Zinc' is not in 'Lead is'",
        "line 4: target_new is empty",
        "line 5: 'Tin is' has the target_new 'blue', which conflicts with 'red' at line 2",
        "line 6: the subject 'ice' is not in 'Ice' in that letter case",
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{}] * 25, r"facts\[9\]: prompt is empty; and 15 more$"),
        ([{"requested_rewrite": [FLAT]}], "requested_rewrite must be one object"),
        (["Tin is red"], r"facts\[0\]: a fact must be a Fact or a mapping"),
        ([FLAT | {"target_new": ["a", "b"]}], "target_new must be text"),
        ([FLAT | {"neighbors": ["Lead is"]}], "neighbors must be pairs"),
    ],
)
def test_other_bad_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        read_facts(rows)


def test_a_table_of_something_else_names_the_missing_column(write_rows):
    with pytest.raises(ValueError, match="no row has target_new; found prompt, subject, target"):
        read_facts(write_rows([{"prompt": "Tin is", "subject": "Tin", "target": "red"}]))


def test_a_locality_prompt_without_an_answer_is_not_dropped_in_silence():
    bare = {"prompt": "Tin is", "subject": "Tin", "target_new": "red", "loc": ["Lead is", "Ice is"]}
    with pytest.warns(UserWarning, match=r"facts\[1\]: a locality prompt needs .* left out 2"):
        assert read_facts([FLAT, bare]) == [EXPECTED, Fact("Tin is", "Tin", "red")]


@pytest.mark.parametrize(("prompt", "message"), [(["a"], "must be text"), (None, "is empty")])
def test_a_bad_prompt_to_remove_is_named(prompt, message, stanchion, write_rows):
    rows = write_rows([{"prompt": "Tin is"}, {"prompt": prompt, "subject": "Oak"}])
    assert f"line 2: prompt {message}" in stanchion("edit", "remove", "folder", rows)[2]
