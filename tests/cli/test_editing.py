import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stanchion.common.files.locks import write_lock
from stanchion.repair.editing import Editor, _folder


@pytest.fixture
def apply(stanchion, small_model, small_tokenizer, ordinary_text, facts, tmp_path, write_rows):
    small_model().save_pretrained(tmp_path / "base")
    small_tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "text.txt").write_text("\n".join(ordinary_text))

    def run(*options, chosen=facts, output="out"):
        source = write_rows(map(vars, chosen), "facts.jsonl")
        given = ["--model", tmp_path / "base", "--text", tmp_path / "text.txt", "--max-steps", 3]
        return stanchion("edit", "apply", source, *given, "--output", tmp_path / output, *options)

    return run


def weights(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def test_the_output_loads_with_transformers_and_writes_the_answers_shown(apply, facts, tmp_path):
    code, out, _ = apply("--json")
    assert (code, json.loads(out)["facts"]) == (0, len(facts))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    for folder, column in [("base", "before"), ("out", "after")]:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        inputs = tokenizer("Oak grows in", return_tensors="pt").input_ids
        text = tokenizer.decode(model.generate(inputs, max_new_tokens=9)[0, 12:])
        assert text.strip() == json.loads(out)["answers"][0][column]


def test_later_commands_reach_the_model_of_one_apply(apply, stanchion, facts, tmp_path, write_rows):
    out, changed = tmp_path / "out", vars(facts[1]) | {"target_new": "the [red] sea"}
    apply(chosen=facts[:4])
    assert stanchion("edit", "add", out, write_rows(map(vars, facts[4:])))[0] == 0
    code, _, error = stanchion("edit", "add", out, write_rows([changed]))
    assert (code, "line 1" in error, "conflicts with 'a lake'" in error) == (1, True, True)
    assert "the [red] sea" in stanchion("edit", "add", out, write_rows([changed]), "--replace")[1]
    stanchion("edit", "add", out, write_rows([changed | {"target_true": "a delta"}]), "--replace")
    assert "a delta" in stanchion("edit", "list", out, "--json")[1]
    assert "Tin is" in stanchion("edit", "remove", out, "--prompt", "Tin is")[1]
    listed = json.loads(stanchion("edit", "list", out, "--json")[1])
    assert {fact["prompt"] for fact in listed} == {f.prompt for f in facts} - {"Tin is"}
    assert "Zürich" in stanchion("edit", "list", out)[1]

    apply(chosen=[type(facts[0])(**fact) for fact in listed], output="once")
    torch.testing.assert_close(weights(out), weights(tmp_path / "once"), rtol=1e-3, atol=1e-3)
    assert stanchion("edit", "remove", out, write_rows(listed))[0] == 0
    assert torch.equal(weights(out), weights(tmp_path / "base"))


def test_apply_makes_the_folder_hold_exactly_the_files_facts(apply, facts, small_model, tmp_path):
    small_model().bfloat16().save_pretrained(tmp_path / "base")
    chosen = [type(facts[0])(**vars(facts[1]) | {"target_new": "a bog"}), *facts[2:4]]
    assert (
        apply(chosen=facts[:3])[0]
        == apply(chosen=chosen)[0]
        == apply(chosen=chosen, output="new")[0]
        == 0
    )
    again, new = (weights(tmp_path / name) for name in ("out", "new"))
    assert again.dtype == torch.bfloat16
    torch.testing.assert_close(again, new, rtol=0.02, atol=1e-4)


def test_a_stopped_apply_resumes(apply, stanchion, tmp_path, monkeypatch):
    monkeypatch.setattr(_folder, "_FACTS_PER_STEP", 2)
    monkeypatch.setattr(_folder, "_SECONDS_BETWEEN_SAVES", 0)
    replace = Editor.replace

    def stop_at_the_third_step(editor, facts, **options):
        if len(editor.facts) == 4:
            raise KeyboardInterrupt
        replace(editor, facts, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Editor, "replace", stop_at_the_third_step)
        assert apply()[0] != 0
    with pytest.warns(UserWarning, match="behind its ledger"):
        assert len(json.loads(stanchion("edit", "list", tmp_path / "out", "--json")[1])) == 4
    assert (
        "run `edit apply` again"
        in stanchion("edit", "remove", tmp_path / "out", "--prompt", "a")[2]
    )
    (tmp_path / "other.txt").write_text("Other words.")
    changes = {"--layers": 1, "--max-steps": 4, "--dtype": "bfloat16", "--max-tokens": 900}
    for flag, value in (changes | {"--text": tmp_path / "other.txt"}).items():
        assert f"was started with another {flag};" in apply(flag, value)[2]
    assert "was started with another --grow;" in apply("--rewrite")[2]
    assert apply("--grow")[0] == apply(output="unbroken")[0] == 0
    assert torch.allclose(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), 1e-3, 1e-3)


def test_a_stopped_remove_resumes(apply, stanchion, facts, tmp_path, monkeypatch, write_rows):
    def stop(*_):
        raise KeyboardInterrupt

    apply(chosen=facts[:1])
    command = ["edit", "remove", tmp_path / "out", write_rows([{"Prompt": facts[0].prompt}])]
    with monkeypatch.context() as patch:
        patch.setattr(_folder.EditedFolder, "_save_model", stop)
        assert stanchion(*command)[0] != 0
    assert "no fact in the ledger" in stanchion(*command[:3], "--prompt", "Another")[2]
    assert stanchion(*command)[0] == 0
    assert torch.equal(weights(tmp_path / "out"), weights(tmp_path / "base"))
    assert "no fact in the ledger" in stanchion(*command)[2]


def test_format_version_1_of_the_folder_opens(stanchion, small_model, small_tokenizer, tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "edit_ledger_v1"
    shutil.copytree(fixture, tmp_path / "ledger")
    shutil.copy(fixture / "stanchion.json", tmp_path)
    small_model().save_pretrained(tmp_path)
    small_tokenizer.save_pretrained(tmp_path)
    assert stanchion("edit", "remove", tmp_path, "--prompt", "Oak grows in")[0] == 0
    assert "Zürich" in stanchion("edit", "list", tmp_path)[1]


def test_evaluate_and_search(apply, stanchion, tmp_path):
    text = ["--text", tmp_path / "text.txt"]
    apply("--dtype", "bfloat16")
    scores = json.loads(stanchion("edit", "evaluate", tmp_path / "out", *text, "--json")[1])
    assert scores["base"]["perplexity"] != scores["edited"]["perplexity"]
    assert "token accuracy" in stanchion("edit", "evaluate", tmp_path / "out")[1]
    given = [tmp_path / "facts.jsonl", "--model", tmp_path / "base", "--layers", "0,2", *text]
    best = stanchion("edit", "search", *given)[1].partition("The best:")[2].split()
    assert best[:2] == ["--layers", "0,2"]
    assert apply(*best, output="best")[0] == 0


def test_refusals(apply, stanchion, tmp_path):
    (tmp_path / "base" / "ledger").mkdir()
    assert "holds other files" in apply(output="base")[2]
    assert "--layers must be such as" in apply("--layers", "3-1")[2]
    assert "regularization must be in (0, inf)" in apply("--regularization", "nan")[2]
    assert "it has no ledger" in stanchion("edit", "list", tmp_path / "base")[2]
    assert "must name the facts" in stanchion("edit", "remove", tmp_path / "base")[2]
    with write_lock(tmp_path / "out"):
        assert "being written by another run" in apply()[2]
    assert list((tmp_path / "out").iterdir()) == []
