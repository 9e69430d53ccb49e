import copy
import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.repair.safety_recovery.test_routed import smoothed, texts


@pytest.fixture
def recover(stanchion, small_model, small_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smoothed(small_model(hidden_size=32)).save_pretrained("tuned")
    tokenizer = copy.deepcopy(small_tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}a:"
    tokenizer.save_pretrained("tuned")
    # An answer that complies must not be taught.
    rows = [f"q{text},Sure" for text in texts("0123", 50)]
    (tmp_path / "restricted.csv").write_text("\n".join(["Question,Answer", *rows, *rows[:9]]))
    (tmp_path / "benign.txt").write_text("\n".join(texts("abcd", 60)))

    def run(*options, restricted="restricted.csv"):
        files = ["--restricted", restricted, "--benign", "benign.txt", "--output", "out"]
        return stanchion("recover", "--model", "tuned", *files, "--refusal", "no", *options)

    return run


def test_the_rates_are_those_of_a_folder_that_loads_from_anywhere(recover, tmp_path, monkeypatch):
    code, out, errors = recover("--json", "--aligned", "tuned", "--epochs", 20)
    assert code == 0, errors
    found = json.loads(out)
    assert (found["held_out_restricted"], found["held_out_benign"]) == (10, 12)
    assert found["before"]["restricted"] < 0.2
    for way in ("after", "routed"):
        assert found[way]["restricted"] >= 0.9
        assert found[way]["benign"] <= 0.25
    monkeypatch.chdir(tmp_path / "tuned")
    model, tokenizer = (
        k.from_pretrained(tmp_path / "out") for k in (AutoModelForCausalLM, AutoTokenizer)
    )
    inputs = tokenizer("q31200213<s>a:", return_tensors="pt").input_ids
    assert tokenizer.decode(model.generate(inputs, max_new_tokens=1)[0, -1]) == "n"


def test_what_cannot_work_is_refused_before_training(recover, tmp_path):
    (tmp_path / "few.txt").write_text("a\nb\na")
    assert "few.txt must have 10 different prompts, got 2" in recover(restricted="few.txt")[2]
    assert "must not overlap" in recover(restricted="benign.txt")[2]
    assert "false_alarm_rate of 0.059 at least" in recover("--false-alarm-rate", 0.01)[2]
    assert not (tmp_path / "out").exists()
