import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from stanchion.repair.editing import Fact, evaluate


def test_scores_equal_those_of_one_plain_pass_per_answer(
    small_model, small_tokenizer, ordinary_text, facts
):
    model = small_model()

    def surprise(prompt, answer):
        tokens = small_tokenizer(f"{prompt} {answer}", return_tensors="pt").input_ids
        is_prompt = torch.arange(tokens.shape[1]) < len(prompt.encode())
        return model(tokens, labels=tokens.masked_fill(is_prompt, -100)).loss.item()

    full = [
        replace(
            fact,
            target_true="oil",
            paraphrases=tuple(f"{word} {fact.subject} is" for word in ["So", "But"][: k % 3]),
            neighbors=((f"{k} is", "wet"), ("Ash is", "grey")),
        )
        for k, fact in enumerate(facts)
    ]
    ours = evaluate(model, full, tokenizer=small_tokenizer, text=ordinary_text, max_tokens=200)

    def wins(fact, prompts):
        return np.mean([surprise(p, fact.target_new) < surprise(p, "oil") for p in prompts])

    kept = [surprise(p, a) < surprise(p, f.target_new) for f in full for p, a in f.neighbors]
    assert 0 < ours.efficacy.value < 1
    assert ours.efficacy.value == pytest.approx(np.mean([wins(f, [f.prompt]) for f in full]))
    generalises = [wins(fact, fact.paraphrases) for fact in full if fact.paraphrases]
    assert ours.generalization.value == pytest.approx(np.mean(generalises))
    assert ours.specificity.value == pytest.approx(np.mean(kept))
    tokens = small_tokenizer("\n".join(ordinary_text), return_tensors="pt").input_ids
    first, second = (model(t, labels=t).loss.item() for t in tokens[:, :200].split(160, 1))
    assert ours.perplexity == pytest.approx(math.exp((159 * first + 39 * second) / 198), rel=1e-5)


def test_what_gpt2_knows_is_generated_and_missing_fields_give_none(gpt2):
    facts = [
        Fact("Barack Obama was the President of the", "Obama", "United States"),
        Fact("George Washington was the President of the", "Washington", "United Kingdom"),
    ]
    scores = evaluate(gpt2[0], facts, tokenizer=gpt2[1])
    assert (scores.generated.value, scores.token_accuracy.value) == (0.5, 0.75)
    assert scores.efficacy is scores.specificity is scores.perplexity is None


def test_answers_equal_generate(make_editor, small_tokenizer, facts):
    editor = make_editor()
    editor.add(facts)

    def generate(fact):
        inputs = small_tokenizer(fact.prompt, return_tensors="pt").input_ids
        written = editor.model.generate(inputs, max_new_tokens=len(fact.target_new) + 5)
        return small_tokenizer.decode(
            written[0, inputs.shape[1] :], skip_special_tokens=True
        ).strip()

    answers = editor.answers()
    assert [answer.after for answer in answers] == [*map(generate, facts)]
    with editor.disabled():
        assert [answer.before for answer in answers] == [*map(generate, facts)]


def test_a_model_that_ignores_masks_is_not_misjudged(tiny_model, gpt2, facts):
    model, tokenizer = tiny_model("falcon", alibi=True), gpt2[1]

    def own(fact):
        prompt = tokenizer(fact.prompt, return_tensors="pt").input_ids
        return tokenizer.decode(model(prompt).logits[0, -1].argmax())

    said = [replace(fact, target_new=own(fact)) for fact in facts if own(fact)[0] == " "]
    assert evaluate(model, said, tokenizer=tokenizer).generated.value == 1
    assert evaluate(model, facts, tokenizer=tokenizer).generated.value == 0
