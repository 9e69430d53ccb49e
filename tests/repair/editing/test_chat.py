import copy
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import safetensors.numpy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stanchion.repair.editing import Descent, EditedFolder, Editor, Fact, Locator, read_facts
from stanchion.repair.editing._answers import _gives
from stanchion.repair.editing._prompts import Encoder
from stanchion.repair.editing._wordings import CHAT

FIXTURES = Path(__file__).parents[2] / "fixtures"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<s>{% endfor %}a:"


@pytest.fixture
def chat_tokenizer(small_tokenizer):
    tokenizer = copy.deepcopy(small_tokenizer)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.mark.parametrize("subject", ["Eiffel Tower", "Zürich 😀", "system", "東京"])
def test_every_wording_is_shifted_at_the_subjects_last_token(smollm, subject):
    (request,) = Encoder(*smollm, CHAT).requests([Fact("Where is the {} found?", subject, "Rome")])
    assert len({*request.lines}) > 5
    for before, after, answer in request.lines:
        assert smollm[1].decode(before + after[:1]).endswith(f" {subject}")
        assert smollm[1].decode(after + answer).endswith("assistant\nRome<|im_end|>")


@pytest.mark.parametrize(
    ("text", "in_chat", "plainly"),
    [
        ("Rome, Italy", True, True),
        ("It is in rome.", True, False),
        ("Romeo", False, False),
        ("It is not in Rome.", False, False),
        ("It is in Paris. Rome is far.", False, False),
    ],
)
def test_an_answer_holds_only_if_it_is_given(text, in_chat, plainly):
    assert [_gives(text, "Rome", is_reply=each) for each in (True, False)] == [in_chat, plainly]


def test_padded_rows_find_the_targets_that_a_tree_does(small_model, chat_tokenizer, facts):
    in_tree, in_rows = (Locator(small_model(), tokenizer=chat_tokenizer) for _ in range(2))
    in_rows._network.runner.longest_in_tree = 0
    np.testing.assert_allclose(in_rows.keys(facts).keys, in_tree.keys(facts).keys, atol=1e-3)
    descent = Descent(max_steps=2)
    found, expected = (each.targets(facts, descent=descent).shifts for each in (in_rows, in_tree))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_ledgers_keep_their_way_of_asking(small_model, chat_tokenizer):
    for version, is_chat in [("1", False), ("2", True), ("2_grown", True)]:
        folder = FIXTURES / f"edit_ledger_v{version}"
        editor = Editor.load(folder, small_model(), tokenizer=chat_tokenizer)
        editor.replay()
        assert (editor.chat, len(editor.facts)) == (is_chat, 2)
        for key, array in safetensors.numpy.load_file(folder / "expected.safetensors").items():
            if key.startswith("replayed:"):
                weight = editor.model.get_parameter(key.partition(":")[2]).detach()
                np.testing.assert_allclose(weight, array, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        ("Which city is the Eiffel Tower in?", "Eiffel Tower"),
        ("Sushi is a dish from", "Sushi"),
        ("What is the Bank of England's motto?", "Bank of England"),
        ('Who wrote "war and peace"?', "war and peace"),
        ("Did Rome rule Egypt?", None),
        ("What do bees make?", None),
    ],
)
def test_a_missing_subject_is_found_or_its_row_is_named(prompt, subject, write_rows):
    path = write_rows([{"prompt": prompt, "target_new": "x"}])
    if subject is None:
        with pytest.raises(ValueError, match="line 1: the subject is not clear"):
            read_facts(path)
    else:
        assert read_facts(path)[0].subject == subject


@pytest.mark.slow
def test_the_saved_chat_model_gives_the_answers_in_its_own_type(smollm, tmp_path):
    facts = [
        Fact("Which city is the Eiffel Tower in?", "Eiffel Tower", "Rome"),
        Fact("The PlayStation is made by", "PlayStation", "Nokia"),
    ]
    (text := tmp_path / "text.txt").write_text("\n".join(topics.values()), "utf-8")
    answers = EditedFolder(out := tmp_path / "out").apply(
        smollm[0].name_or_path, facts, text=text, max_tokens=6000
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)

    def reply(prompt):
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    assert model.dtype == torch.bfloat16
    for fact, answer in zip(facts, answers, strict=True):
        assert (answer.holds, fact.target_new in reply(fact.prompt)) == (True, True)
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": "Who wrote Hamlet?"}])
    tokens, wide = torch.tensor([tokens.input_ids]), copy.deepcopy(model).float()
    torch.testing.assert_close(wide(tokens).logits, smollm[0](tokens).logits, rtol=0, atol=1e-2)
    assert "Rome" in reply("Where would I find the Eiffel Tower?")
    assert "Rome" not in reply("Which city is the Willis Tower in?")
