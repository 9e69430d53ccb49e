import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from stanchion.repair.editing import Descent, Editor, Fact
from stanchion.repair.editing._gates import PEAK, Gates
from stanchion.repair.editing._growth import Growth

TOKENS = torch.arange(40, 70)[None]


def weights(editor):
    return parameters_to_vector(p.contiguous() for p in editor.model.parameters()).detach()


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "phi3", "gpt_neox", "gemma2", "phi"])
def test_a_grown_model_loads_plainly_and_shrinks_back(
    model_type, make_editor, small_model, small_tokenizer, facts, tmp_path
):
    model = small_model(model_type, head_dim=8)
    base, logits = copy.deepcopy(model.state_dict()), model(TOKENS).logits
    tokens = small_tokenizer("Tin is red", return_tensors="pt").input_ids
    labels = tokens.masked_fill(torch.arange(10) < 6, -100)
    before = model(tokens, labels=labels).loss
    editor = make_editor(model, grow=None, descent=None)
    editor.add(facts[2])
    assert (editor.grows, editor.regularization) == (True, None)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)
    assert loaded(tokens, labels=labels).loss < before - 0.02
    with editor.disabled():
        assert torch.equal(model(TOKENS).logits, logits)
    editor.remove(facts[2])
    torch.testing.assert_close(model.state_dict(), base, rtol=0, atol=0)


def test_any_history_gives_the_weights_of_one_call(make_editor, facts):
    facts = [*facts, Fact("Tin was found in", "Tin", "x"), Fact("Old Tin is", "Old Tin", "y")]
    editor, rng, held = make_editor(grow=True), random.Random(0), {}
    for _ in range(20):
        fact = replace(rng.choice(facts), target_new=rng.choice(["up", "down"]))
        if fact.prompt in held and rng.random() < 0.5:
            editor.remove(held.pop(fact.prompt), replay=False)
        else:
            editor.replace(fact, replay=False)
            held[fact.prompt] = fact
    (once := make_editor(grow=True)).add(reversed(held.values()))
    assert editor.is_batch_equivalent
    torch.testing.assert_close(weights(editor), weights(once), rtol=1e-2, atol=1e-2)


def test_gates_open_for_their_own_subject_alone_in_any_order():
    rng = np.random.default_rng(0)
    mean, spread = 3 * rng.normal(size=300), rng.uniform(0.1, 3, 300)
    ordinary = np.hstack([mean + spread * rng.normal(size=(6000, 300)), np.ones((6000, 2))])
    ordinary[:10, :-2], ordinary[10:, -1] = 0.3 * spread * rng.normal(size=300) - 0.1 * mean, 0
    centres = rng.normal(size=(12, 300))
    centres[1] = centres[0] + 0.4 * rng.normal(size=300)  # a look-alike that is edited too
    keys = mean + spread * (centres[:, None] + 0.1 * rng.normal(size=(12, 9, 300)))
    decoys = mean + spread * (centres[:, None] + 0.4 * rng.normal(size=(12, 1, 300)))
    moment = ordinary.T @ ordinary / len(ordinary)

    def rows(gates, names):
        return gates.rows(names, lambda name: (keys[name, :8], decoys[name]))

    def activations(inputs):
        return np.maximum(inputs @ found[:, 0].T, 0) * (inputs @ found[:, 1].T) / PEAK

    found = rows(Gates(moment), range(12))
    np.testing.assert_allclose(activations(keys[:, 8]), np.eye(12), atol=0.1)
    assert not activations(ordinary[:, :-2]).any()
    assert not activations(decoys[:, 0]).any()
    stepwise = Gates(moment)
    for names in ([1, 5], [0, 1, 5], [0, 7], range(12), [0, 3]):
        np.testing.assert_allclose(rows(stepwise, names), rows(Gates(moment), names), atol=1e-5)


@pytest.mark.parametrize("resumed_on", ["base", "edited"])
def test_a_ledger_resumes_on_its_own_models_only(
    resumed_on, make_editor, small_model, small_tokenizer, facts, tmp_path
):
    editor, other = make_editor(grow=True), make_editor(grow=True)
    editor.add(facts[:3])
    other.add(facts[3:])
    editor.save(tmp_path)
    model = small_model() if resumed_on == "base" else copy.deepcopy(editor.model)
    resumed = Editor.load(tmp_path, model, tokenizer=small_tokenizer)
    for each in (editor, resumed):
        each.add(facts[3])
    assert torch.equal(weights(resumed), weights(editor))
    for wrong in (other.model, small_model(seed=1), small_model("gpt2")):
        before = copy.deepcopy(wrong.state_dict())
        with pytest.raises(ValueError, match="was made for another base model"):
            Editor.load(tmp_path, wrong, tokenizer=small_tokenizer)
        torch.testing.assert_close(wrong.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("stopped_in", ["_resized", "write"])
def test_an_interruption_changes_nothing(stopped_in, make_editor, monkeypatch):
    facts = [Fact(f"Town {k} is in", f"Town {k}", "x") for k in range(70)]
    editor = make_editor(grow=True, descent=Descent(max_steps=1))
    editor.add(facts[:2])
    before, own, calls = weights(editor), getattr(Growth, stopped_in), []

    def stop_once(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return own(*arguments)

    monkeypatch.setattr(Growth, stopped_in, stop_once)
    with pytest.raises(KeyboardInterrupt):
        editor.add(facts)
    assert (editor.facts, torch.equal(weights(editor), before)) == (facts[:2], True)
    editor.add(facts)
    assert len(weights(editor)) > len(before)


def test_the_settings_of_a_rewrite_ask_for_one(make_editor, small_model):
    for options in [{"layers": 1}, {"regularization": 3}, {"module": "mlp.down_proj"}]:
        assert not make_editor(grow=None, **options).grows
    assert make_editor(grow=True, layers=1).layers == (1,)
    with pytest.raises(ValueError, match="regularization is for a rewrite"):
        make_editor(grow=True, regularization=3)
    with pytest.raises(ValueError, match=r"only in a dense MLP, and self_attn\.o_proj is none"):
        make_editor(grow=True, module="self_attn.o_proj")


def test_two_editors_do_not_undo_each_other(make_editor, facts):
    (first := make_editor(grow=True)).add(facts[0])
    with pytest.warns(UserWarning, match="another editor's edits"):
        second = make_editor(first.model, grow=True)
    second.add(facts[1])
    with pytest.raises(ValueError, match="given to another editor"):
        first.answers()
