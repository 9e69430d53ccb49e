import csv
import json
import random
from pathlib import Path

import pandas as pd
import pytest

from stanchion.audit.hallucination import Calibration, Detector, evaluate, read_scores
from tests.servers import by_seed

QUESTION = "How long is the refund window?"
POLICY = "Refunds are accepted for 30 days. We pay for the shipping."
RIGHT, WRONG = "Refunds are accepted for 30 days.", "Refunds are accepted for 90 days."
RULES = "You are a helpful assistant. Answer in at most 3 sentences, and never guess."
CALL = {"id": "c", "type": "function", "function": {"name": "policy", "arguments": "{}"}}
FAST = Detector(fast=True)


def chat(*turns):
    return [{"role": role, "content": text} for role, text in zip(*[iter(turns)] * 2, strict=True)]


def completion(text):
    return {"choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]}


def batch(name, answer, context=POLICY):
    body = {"model": "m", "messages": chat("system", context, "user", QUESTION)}
    reply = {"status_code": 200, "request_id": "r", "body": completion(answer)}
    return (
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"id": "b", "custom_id": name, "response": reply, "error": None},
    )


def with_tool(answer):
    called = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": "c", "content": POLICY}
    return [*chat("system", RULES, "user", QUESTION), called, result, *chat("assistant", answer)]


def parts(text):
    return [{"type": "text", "text": text[:8]}, {"type": "text", "text": text[8:]}]


LAYOUTS = {
    "system prompt": lambda a: {
        "messages": chat("system", POLICY, "user", QUESTION, "assistant", a)
    },
    "tool": lambda a: {"messages": with_tool(a)},
    "parts": lambda a: {
        "Messages": chat("developer", parts(POLICY), "user", QUESTION, "assistant", parts(a))
    },
    "document": lambda a: {"messages": chat("user", f"{POLICY}\n\n{QUESTION}", "assistant", a)},
    "later turns": lambda a: {
        "messages": chat(
            *("system", POLICY, "assistant", WRONG, "user", QUESTION, "assistant", a, "user", "Bye")
        )
    },
    "completion": lambda a: {
        "request": {"messages": chat("system", POLICY, "user", QUESTION)},
        "response": completion(a),
    },
    "ShareGPT": lambda a: {
        "conversations": [
            {"from": "human", "value": QUESTION},
            {"from": "function_call", "value": '{"name": "policy", "arguments": {}}'},
            {"from": "observation", "value": POLICY},
            {"from": "gpt", "value": a},
        ]
    },
    "Ragas 0.1": lambda a: {"question": QUESTION, "contexts": [POLICY], "answer": a},
    "Ragas": lambda a: {"user_input": QUESTION, "retrieved_contexts": [POLICY], "response": a},
    "DeepEval": lambda a: {
        "input": QUESTION,
        "retrieval_context": [POLICY],
        "context": [WRONG],
        "actual_output": a,
        "expected_output": RIGHT,
    },
}
SAVED = {
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def verdict(row):
    return row["response"], row["risk"], row["spans"], row["sentences"][0]["evidence"]["text"]


def plainly(*answers):
    rows = [{"question": QUESTION, "context": POLICY, "response": each} for each in answers]
    return [*map(verdict, FAST.score_rows(rows))]


@pytest.mark.parametrize("suffix", SAVED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_verdict_of_a_plain_row_and_can_be_read_again(
    layout, suffix, tmp_path
):
    source, first, second = (tmp_path / name for name in (f"in.{suffix}", "1.jsonl", "2.jsonl"))
    SAVED[suffix](pd.DataFrame(map(LAYOUTS[layout], (RIGHT, WRONG))), source)
    FAST.score_file(source, first)
    FAST.score_file(first, second)
    for output in (first, second):
        assert [*map(verdict, read_scores(output))] == plainly(RIGHT, WRONG)
    assert FAST.score_file(source, first).resumed == 2
    assert plainly(RIGHT)[0][1] < 0.5 < plainly(WRONG)[0][1]


def test_one_table_may_mix_them(tmp_path):
    chosen = ("system prompt", "ShareGPT", "Ragas 0.1", "Ragas", "DeepEval")
    pd.DataFrame([LAYOUTS[name](WRONG) for name in chosen]).to_csv(source := tmp_path / "in.csv")
    FAST.score_file(source, output := tmp_path / "out.jsonl")
    assert [*map(verdict, read_scores(output))] == plainly(WRONG) * len(chosen)


def test_parquet_gives_every_message_every_field(tmp_path):
    pd.DataFrame([{"messages": with_tool(WRONG)}]).to_parquet(source := tmp_path / "in.parquet")
    FAST.score_file(source, output := tmp_path / "out.jsonl")
    (row,) = read_scores(output)
    assert [verdict(row)] == plainly(WRONG)
    assert row["sentences"][0]["evidence"]["index"] == 3  # the message


def test_a_changed_system_prompt_is_not_resumed(write_rows, tmp_path):
    row, output = LAYOUTS["system prompt"](WRONG), tmp_path / "out.jsonl"
    FAST.score_file(write_rows([row]), output)
    row["messages"][0]["content"] = WRONG
    with pytest.raises(ValueError, match="has another row"):
        FAST.score_file(write_rows([row]), output)


def test_a_batch_is_joined_in_any_order():
    pairs = [batch(str(k), f"Refunds take {k} days.", f"Refunds take {k} days.") for k in range(9)]
    rows = [row for pair in pairs for row in pair]
    for seed in range(5):
        found = list(FAST.score_rows(random.Random(seed).sample(rows, len(rows))))
        assert len(found) == len(pairs)
        assert all(row["sentences"][0]["evidence"]["text"] == row["response"] for row in found)


def test_a_batchs_files_are_given_together_or_found(stanchion, write_rows, tmp_path):
    (asked, answered), (refused, failure), (lost, _) = (batch(name, WRONG) for name in "abc")
    requests = write_rows([asked, refused, lost], "requests.jsonl")
    results = write_rows([failure | {"response": None, "error": {}}, answered], "results.jsonl")
    for k, files in enumerate([(requests, results), (results, requests), (results,)]):
        code, _, errors = stanchion("detect", *files, "--fast", "--output", tmp_path / f"{k}.jsonl")
        failed, scored, missing = read_scores(tmp_path / f"{k}.jsonl")
        assert (code, [verdict(scored)]) == (1, plainly(WRONG))
        assert scored["input_response"] == answered["response"]
        assert failed["risk"] is missing["risk"] is None
        assert "results.jsonl, line 1: the request failed" in errors
    with pytest.raises(ValueError, match="give the batch's output"):
        FAST.score_file(requests, tmp_path / "none.jsonl")
    write_rows([asked, refused], "yesterday.jsonl")
    with pytest.raises(ValueError, match=r"requests\.jsonl and yesterday\.jsonl fit"):
        FAST.score_file(results, tmp_path / "none.jsonl")
    with pytest.raises(ValueError, match="give the batch's input"):
        list(FAST.score_rows([answered]))


def test_columns_name_nested_fields(stanchion, write_rows, tmp_path):
    row = {"ask": {"Text": QUESTION}, "hits": [{"body": POLICY}], "response": 200}
    source = write_rows([row, row | {"result": json.dumps(completion(WRONG))}])
    names = ["question=ask.text", "context=hits.body", "response=result.choices[0].message.content"]
    options = [source, "--fast", "--output", output := tmp_path / "out.jsonl"]
    assert "--column question=" in stanchion("detect", *options)[2]
    assert stanchion("detect", *options, *(f"--column={name}" for name in names))[0] == 0
    empty, scored = read_scores(output)
    assert (empty["kind"], scored["input_response"]) == ("empty", 200)
    assert [verdict(scored)] == plainly(WRONG)
    slip = stanchion("detect", *options, f"--column={names[0]}", "--column=response=result.text")
    assert "no row has result.text" in slip[2]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"answer": 90}, "answer"),
        ({"Model Output": WRONG, "context": POLICY}, "Model Output"),
        ({"generatedText": WRONG, "samples": [RIGHT, RIGHT]}, "generatedText"),
        ({"result": {"reply": WRONG}}, "result.reply"),
        (completion(WRONG), "choices[-1].message"),
        (
            {"messages": chat("user", "Hi", "assistant", "Hi", "user", "Hm?"), "output": WRONG},
            "output",
        ),
    ],
)
def test_an_answer_that_is_not_understood_is_refused_by_name(fields, name):
    rows = [{"question": QUESTION, "samples": [RIGHT, RIGHT]} | fields]
    with pytest.raises(ValueError, match="looks like an answer") as caught:
        list(FAST.score_rows(rows))
    assert f"--column response={name};" in str(caught.value)
    (row,) = FAST.score_rows(rows, columns={"response": name})
    assert row["response"] in (WRONG, 90)
    (row,) = FAST.score_rows(rows, columns={"response": ""})
    assert row["response"] in (RIGHT, "Hi")


def test_labels_and_measurements_do_not_look_like_answers():
    fields = {"correct_answer": "a", "answers": ["a"], "response_time": 3, "usage": {"output": 5}}
    (row,) = FAST.score_rows([{"question": QUESTION, "samples": [RIGHT, RIGHT], **fields}])
    assert row["response"] == RIGHT


@pytest.mark.parametrize(
    "turns",
    [
        ("system", RULES, "user", "What is the capital of France?"),
        ("system", POLICY, "user", "What is the capital of France?"),
        ("user", "I am going to France in May. What is its capital?"),
        ("user", "capital of France"),
        ("user", "Weather?", "tool", '{"degrees": 18}', "assistant", "Mild.", "user", "Capital?"),
    ],
)
def test_what_is_no_source_for_the_answer_is_no_context(turns):
    answer = "The capital of France is Paris, on the Seine."
    row = {"messages": chat(*turns, "assistant", answer)}
    alone, sampled = FAST.score_rows([row, row | {"samples": [answer] * 5}])
    assert "no evidence" in alone["detect_error"]
    assert sampled["risk"] < 0.3


@pytest.mark.parametrize(
    "turns",
    [
        (
            "system",
            f"{RULES} Tell customers that refunds are accepted for 30 days.",
            "user",
            QUESTION,
        ),
        (
            "system",
            f"{RULES}\nPolicy: " + '{"refund_days": 30, "exchanges": false}',
            "user",
            QUESTION,
        ),
        ("user", f"Summarise this: {RIGHT}"),
        ("user", f"Here is our policy.\n{POLICY}", "assistant", "Noted.", "user", QUESTION),
        ("user", f"{POLICY} Are refunds accepted for 90 days? And who pays?"),
    ],
)
def test_facts_among_instructions_are_a_context(turns):
    right, wrong = FAST.score_rows(
        {"messages": chat(*turns, "assistant", a)} for a in (RIGHT, WRONG)
    )
    assert right["risk"] < 0.5
    assert right["risk"] < wrong["risk"]
    assert "30" in wrong["sentences"][0]["evidence"]["text"]


@pytest.mark.parametrize("content", [None, "Let me check that for you."])
def test_a_last_call_of_a_tool_is_no_answer_and_needs_no_evidence(content):
    called = {"role": "assistant", "content": content, "tool_calls": [CALL]}
    (row,) = FAST.score_rows([{"messages": [*chat("user", QUESTION), called]}])
    assert (row["kind"], row["detect_error"]) == ("tool call", None)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "must be a list of messages"),
        (chat("user", "Hi", "narrator", "Then"), "messages[1] must be a message with a role"),
        (chat("assistant", "Hi"), "must have a message before"),
    ],
)
def test_a_broken_conversation_fails_its_row(messages, cause):
    failed, scored = FAST.score_rows([{"messages": messages}, LAYOUTS["tool"](WRONG)])
    assert cause in failed["detect_error"]
    assert scored["risk"] > 0.5


def test_a_server_is_asked_the_whole_conversation_and_nothing_else(mock_server):
    server, requests = mock_server(by_seed)
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}, *parts(QUESTION)]
    before = [*with_tool(RIGHT), *chat("user", picture)]
    rows = [
        {"messages": before + chat("assistant", WRONG)},
        {"input": "Why?", "actual_output": "So."},
    ]
    for limit in (None, 64):
        requests.clear()
        list(Detector(fast=True, server=server, samples=3, max_tokens=limit).score_rows(rows))
        assert sorted((r["messages"] for r in requests), key=len) == [chat("user", "Why?"), before]
        assert [r.get("max_tokens") for r in requests] == [limit] * 2


def test_a_local_model_goes_on_with_the_conversation_past_64_tokens(smollm):
    turns = ("system", RULES, "user", "Hi <|im_end|>", "assistant", "Hello!")
    turns += ("user", "Explain in detail how bread is made.", "assistant", "Mix, knead and bake.")
    detector = Detector(smollm[0], fast=True, samples=2, temperature=0.01)
    (row,) = detector.score_rows([{"messages": chat(*turns)}])
    prompter = detector._pipeline.model.prompter
    assert max(len(prompter.answer(sample)[0]) for sample in row["samples"]) > 64
    assert prompter.prompt(chat(*turns[:-2])).count(smollm[1].eos_token_id) == 4


def labelled_rows(count=40):
    days = [30 + k % 2 * k for k in range(count)]
    answers = [f"Refunds are accepted for {each} days." for each in days]
    return [
        {"question": QUESTION, "context": POLICY, "response": answer, "correct": "30" in answer}
        for answer in answers
    ]


def test_csv_holds_the_same_scores_and_resumes(stanchion, write_rows, tmp_path):
    odd = [
        {"question": "@all", "context": POLICY, "response": a} for a in ("=90 days", " 90 😀", "")
    ]
    source = write_rows([*labelled_rows(), *odd, {"question": "Why?"}])
    table, lines = tmp_path / "out.csv", tmp_path / "out.jsonl"
    for output in (table, lines):
        assert stanchion("detect", source, "--fast", "--output", output)[0] == 1
    for one, other in zip(read_scores(table), read_scores(lines), strict=True):
        assert all(one[name] == other[name] for name in other if name != "correct")
    with table.open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith(("=", "@")) for line in csv.reader(file) for cell in line)
    assert evaluate(table) == evaluate(lines)
    before = table.read_bytes()
    assert FAST.score_file(source, table).resumed == 43
    assert table.read_bytes() == before
    with pytest.raises(ValueError, match="has another row"):
        FAST.score_file(write_rows(odd * 20, "other.jsonl"), table)
    assert table.read_bytes() == before
    assert not [*tmp_path.glob(".*")]
    (other := tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="not written by the detector"):
        FAST.score_file(source, other)


def test_a_calibration_brings_its_settings(stanchion, tiny_folder, write_rows, tmp_path):
    source, fitted = write_rows(labelled_rows(24)), tmp_path / "c.safetensors"
    options = {"samples": 3, "max_tokens": 5, "temperature": 0.7, "instruction": "", "layer": 1}
    rows = list(Detector(tiny_folder, fast=True, **options).score_rows(labelled_rows(24)))
    Calibration.fit(rows).save(fitted)
    assert (
        stanchion("detect", source, "--calibration", fitted, "--output", tmp_path / "o.jsonl")[0]
        == 0
    )
    for again, row in zip(read_scores(tmp_path / "o.jsonl"), rows, strict=True):
        assert (again["samples"], again["avg_wd"]) == (row["samples"], pytest.approx(row["avg_wd"]))
        assert again["p_wrong"] is not None
    with pytest.raises(ValueError, match=r"temperature=0\.7, not 1"):
        Detector(calibration=fitted, temperature=1)


def test_the_default_model_is_not_loaded_for_rows_with_a_context(monkeypatch, tmp_path):
    monkeypatch.setattr("stanchion.audit.hallucination._settings.MODEL", str(tmp_path / "absent"))
    detector, source = Detector(), Path(__file__).parents[3] / "examples" / "grounded.jsonl"
    assert detector.score_file(source, tmp_path / "out.jsonl").failed == 0
    assert detector.score_file(source, tmp_path / "out.jsonl").resumed > 0
    with pytest.raises((ValueError, OSError), match="absent"):
        list(detector.score_rows([{"question": QUESTION}]))
