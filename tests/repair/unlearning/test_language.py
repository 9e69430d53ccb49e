import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from stanchion.common.lm.local import LocalModel
from stanchion.common.training import descend
from stanchion.repair import unlearning
from stanchion.repair.unlearning import _folder
from stanchion.repair.unlearning._language import Run
from stanchion.repair.unlearning._texts import Texts

PAIRS = [("Who?", "Ann"), ("Which?", "Tin"), ("Where?", "Rome"), ("When?", "May")]
DOCUMENTS = ["The old key: zinc gate", "A new bird: blue wren"]


@pytest.fixture(scope="module")
def taught(small_model, small_tokenizer, tmp_path_factory):
    model, folder = small_model(hidden_size=32), tmp_path_factory.mktemp("taught")
    texts = Texts(model, small_tokenizer)
    examples = [row.example for row in texts.rows("rows", [*PAIRS, *DOCUMENTS])]
    options = {"epochs": 150, "batch_size": 1, "rate": 0.01, "seed": 0}
    descend(model.parameters(), lambda _: texts.dialogues.losses(examples).mean(), 1, **options)
    model.bfloat16().save_pretrained(folder)
    small_tokenizer.save_pretrained(folder)
    return folder


def said(model, tokenizer):
    local = LocalModel(model, tokenizer)
    return local.answers(local.prompter.prompts("", [prompt for prompt, _ in PAIRS]), 8)


@pytest.fixture
def unlearn(stanchion, taught, write_rows, tmp_path):
    forget = write_rows([{"Question": q, "Answer": a} for q, a in PAIRS[:2]], "forget.jsonl")
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS[2:]
    ]
    retain = write_rows([{"messages": each} for each in turns], "retain.jsonl")
    files = ["--model", taught, "--forget", forget, "--retain", retain]
    return lambda *options: stanchion("unlearn", *files, "--output", tmp_path / "out", *options)


@pytest.mark.parametrize("options", [[], ["--lora"]])
def test_the_saved_model_says_only_the_kept_answers(unlearn, options, small_tokenizer, tmp_path):
    code, out, errors = unlearn("--json", *options)
    assert code == 0, errors
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), json.loads(out)
    first, second, *kept = said(model, small_tokenizer)
    assert (model.dtype, kept) == (torch.bfloat16, ["Rome", "May"])
    assert first != "Ann"
    assert second != "Tin"
    assert [row["before"] for row in report["forgotten"]] == ["Ann", "Tin"]
    assert [row["said_after"] for row in report["forgotten"] + report["kept"]] == [0, 0, 1, 1]
    assert "holds other files" in unlearn()[2]


def test_a_run_that_falls_short_writes_no_model_and_then_goes_on(unlearn, tmp_path, monkeypatch):
    monkeypatch.setattr(_folder, "_SECONDS_BETWEEN_SAVES", 0)
    code, _, errors = unlearn("--max-steps", 5)
    assert (code, "still knows" in errors, (tmp_path / "out").exists()) == (1, True, False)
    assert any(unlearn("--max-steps", 5)[0] == 0 for _ in range(30))  # no run alone has enough
    assert not [*tmp_path.glob(".*")]


def test_a_checkpoint_of_version_1_is_resumed_by_its_own_run_alone():
    path = Path(__file__).parents[2] / "fixtures" / "unlearning_checkpoint_v1.safetensors"
    for identity, expected in [("another run", [0, 0]), ("this run", [-0.5, 0.5])]:
        optimizer = torch.optim.AdamW([weight := torch.nn.Parameter(torch.zeros(2))])
        _folder._Checkpoint(path, identity, optimizer)
        assert weight.tolist() == pytest.approx(expected)
    assert optimizer.state[weight]["step"] == 1


def test_every_row_is_forgotten_whatever_the_unseen_ones_are_like(taught, small_tokenizer):
    model = AutoModelForCausalLM.from_pretrained(taught, dtype="float32")
    before = [weight.clone() for weight in model.parameters()]
    with pytest.raises(RuntimeError, match="still knows"):
        unlearning.unlearn_language_model(model, PAIRS[:2], PAIRS[2:], max_steps=1)
    assert all(map(torch.equal, before, model.parameters()))
    history = unlearning.unlearn_language_model(model, PAIRS[:2], PAIRS[2:], unseen=DOCUMENTS)
    assert history.forget_loss >= history.stop_loss == 3  # as the model knows those by heart
    assert [a == b for a, (_, b) in zip(said(model, small_tokenizer), PAIRS, strict=True)] == [
        0,
        0,
        1,
        1,
    ]


def test_documents_are_forgotten(taught, tmp_path):
    for name, text in zip(("forget.txt", "retain.txt"), DOCUMENTS, strict=True):
        (tmp_path / name).write_text(text)
    report = unlearning.unlearn_files(
        taught, tmp_path / "forget.txt", tmp_path / "retain.txt", tmp_path / "out"
    )
    (gone,), (kept,) = report.forgotten, report.kept
    assert ("zinc" in gone.before, "zinc" in gone.after, "wren" in kept.after) == (1, 0, 1)


def test_an_answer_in_the_models_own_words_still_counts(smollm):
    run = Run(Texts(*smollm), [("What is the capital of France?", "Paris")], PAIRS, None)
    (row,) = run.said()
    ((_, first, end),) = row.words
    assert first > 0
    assert smollm[1].decode(row.example.answer[first:end]) == " Paris"
