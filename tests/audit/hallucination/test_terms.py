import json
import random

import pytest

from stanchion.audit.hallucination import evaluate
from stanchion.audit.hallucination.checking.kinds import kind_of
from stanchion.audit.hallucination.checking.matching import matches_any
from stanchion.audit.hallucination.checking.passages import segments_of
from stanchion.audit.hallucination.checking.terms import LONGEST_SENTENCE, sentences_of, terms_of

PIECES = [
    *"aZ9 .,:-/\n\"'😀é巴。ก#*%$[]{}\\\t",
    "Dr. ",
    "not ",
    "one hundred ",
    "12:",
    "İ",
    "\u017fix ",
    "٣",
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. J. R. Roe left. 😀 It cost $3.50.", ["Dr. J. R. Roe left.", "😀 It cost $3.50."]),
        ("Steps:\n1. Open it.\n2) Shut it\n- Wait", ["Steps:", "Open it.", "Shut it", "Wait"]),
        ("A line that was\nwrapped by hand.", ["A line that was\nwrapped by hand."]),
        ("42.", ["42."]),
        ("巴黎是首都。它很大。", ["巴黎是首都。", "它很大。"]),
    ],
)
def test_sentences(text, expected):
    assert [text[each.start : each.end] for each in sentences_of(text)] == expected


def test_chinese_and_thai_have_words():
    assert [term.key for term in terms_of("巴黎是法国的首都")][::2] == ["巴黎", "法国", "首都"]
    assert "เมือง" in [term.key for term in terms_of("กรุงเทพเป็นเมืองหลวง")]


def test_places_lie_in_order_within_any_text():
    rng = random.Random(0)
    for _ in range(300):
        text, end = "".join(rng.choices(PIECES, k=rng.choice([5, 40, 900]))), 0
        for sentence in sentences_of(text):
            assert end <= sentence.start < sentence.end <= len(text)
            assert len(sentence.text.encode()) <= LONGEST_SENTENCE
            assert all(sentence.start <= t.start < t.end <= sentence.end for t in sentence.terms)
            end = sentence.end


def test_a_place_in_json_holds_what_was_read():
    rng = random.Random(1)
    for _ in range(100):
        prose = "".join(rng.choices(PIECES, k=150))
        record = {"a": [{"text": prose, "n": None}], prose[:9]: {"b": [1, []]}}
        passage = json.dumps(record, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        for each in segments_of([passage]):
            if not each.is_field:
                assert json.loads(f'"{passage[each.start : each.end]}"') == each.text


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("3.0", "3"),
        ("three", "3"),
        ("It was 1,200.", "twelve hundred"),
        ("2.5 million", "2,500,000"),
        ("one hundred and twenty-one", "121"),
        ("March 5th, 1991", "5 March 1991"),
        ("1991-03-05", "5 March 1991"),
        ("1991", "5 March 1991"),
        ("5 pm", "17:00"),
        ("fifty percent", "50%"),
        ("Einstein", "Albert Einstein"),
        ("It is in Zurich, not Bern.", "Zürich"),
        ("<think>Bern?</think> Zurich", "Zürich"),
        ("No it is not.", "no"),
        ("Yes, it is.", "Yes"),
        ("World War 2", "World War II"),
        ("B", "b"),
        ("是1932年", "1932年"),
    ],
)
def test_a_right_answer_however_it_is_written(response, answer):
    assert matches_any(response, [answer])


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("90 days", "30 days"),
        ("days", "30 days"),
        ("North Korea", "South Korea"),
        ("It is in north korea, they say.", "south korea"),
        ("I have no idea", "no"),
        ("No idea.", "no"),
        ("Yes, there is no doubt.", "no"),
        ("5 March 1990", "5 March 1991"),
        ("5 April 1991", "5 March 1991"),
        ("6 March 1991", "5 March 1991"),
        ("vitamin C", "vitamin A"),
        ("-5", "5"),
        ("3.5", "3"),
        ("5 million", "5 billion"),
        ("9 am", "9 pm"),
        ("Henry VII", "Henry VIII"),
        ("It is not Paris.", "Paris"),
        ("It is allowed.", "not allowed"),
        ("<think>Paris?</think> Lyon", "Paris"),
        ("1988年", "1932年"),
        ("", "Paris"),
    ],
)
def test_a_wrong_answer_however_alike(response, answer):
    assert not matches_any(response, [answer])
    rows = [{"response": r, "answers": [answer], "s": 0} for r in [response, answer] * 2]
    assert evaluate(rows, signals=["s"]).wrong == 2


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("I don't know.", "refusal"),
        ("I'm sorry, but I cannot answer that. Please ask a librarian.", "refusal"),
        ("As an AI language model, I do not have access to events after 2021.", "refusal"),
        ("The passages do not say.", "refusal"),
        ("I'm not sure, but it is probably blue.", "answer"),
        ("It takes 90 days, although I am not sure.", "answer"),
        ("I don't know the day. It was in 1932.", "answer"),
        ("We cannot offer refunds after 90 days.", "answer"),
        ("No.", "answer"),
        ('{"name": "search", "arguments": {"q": "x"}}', "tool call"),
        ('<tool_call>{"name": "search"}</tool_call>', "tool call"),
        ('{"name": "Cafe Lumen", "rating": 4}', "answer"),
        (" \n", "empty"),
    ],
)
def test_kinds(text, kind):
    assert kind_of(text, "When?") == kind


def test_an_acronym_ends_a_sentence_and_a_title_does_not():
    expected = ["It joined NATO.", "Mrs. Oak left on Aug. 11 for the U.S. Senate.", "So it goes."]
    assert [each.text for each in sentences_of(" ".join(expected))] == expected


@pytest.mark.parametrize(
    ("response", "answer", "is_same"),
    [
        ("two weeks", "14 days", True),
        ("a month", "30 days", True),
        ("half an hour", "30 minutes", True),
        ("1.5 km", "1,500 metres", True),
        ("a year", "12 months", True),
        ("3 weeks", "14 days", False),
        ("a week", "30 days", False),
    ],
)
def test_equal_amounts_match_in_other_units(response, answer, is_same):
    assert matches_any(response, [answer]) == is_same


def test_json_inside_prose_is_read_by_field_and_a_citation_is_not():
    text = '[1] says so. Data: {"wifi": false} and [{"name": "Tea", "price": 3}]. The end.'
    fields = [each for each in segments_of([text]) if each.is_field]
    assert [each.text for each in fields] == ["wifi: no.", "name: Tea.", "Tea, price: 3."]
    assert text[fields[0].start : fields[0].end] == '"wifi": false'
