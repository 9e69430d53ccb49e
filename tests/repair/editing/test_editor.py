import copy
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from stanchion import ops
from stanchion.repair.editing import Descent, Editor, Fact, Locator, evaluate, search

TOKENS = torch.arange(40, 70)[None]


def gap(ours, expected):
    return float((ours - expected).norm() / expected.norm())


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_one_layer_equals_the_closed_form_after_any_history(
    model_type, make_editor, small_model, small_tokenizer, ordinary_text, facts
):
    base = small_model(model_type)
    editor = make_editor(copy.deepcopy(base), layers=1, regularization=30)
    rng, held = random.Random(0), {}
    for _ in range(25):
        fact = replace(rng.choice(facts), target_new=rng.choice(["up", "down", "left"]))
        if fact.prompt in held and len(held) > 3 and rng.random() < 0.5:
            editor.remove(held.pop(fact.prompt))
        else:
            editor.replace(fact)
            held[fact.prompt] = fact
        assert editor.is_batch_equivalent
    assert set(editor.facts) == set(held.values())

    locator = Locator(base, tokenizer=small_tokenizer, layers=1)
    keys = locator.keys(editor.facts).keys[:, 0].astype(float)
    keys = np.concatenate(keys)
    targets = locator.targets(editor.facts, descent=Descent(max_steps=3)).shifts[:, 0].repeat(2, 0)
    (moment,) = locator.moments(ordinary_text, cache=False)
    expected = np.linalg.solve(30 * moment.astype(float) + keys.T @ keys / 2, keys.T @ targets / 2)
    changes = {k: v - base.state_dict()[k] for k, v in editor.model.state_dict().items()}
    ((name, change),) = [(name, change) for name, change in changes.items() if change.any()]
    assert name.endswith(f".1.{locator.module}.weight")
    assert gap(change if model_type == "gpt2" else change.T, torch.tensor(expected)) < 1e-4


def test_several_layers_equal_one_call_only_after_a_replay(make_editor, change_of, facts):
    batch, editor = make_editor(), make_editor()
    batch.add(facts[1:])
    editor.prepare(facts)
    for fact in reversed(facts):
        editor.add(fact)
    editor.remove(facts[0].prompt, replay=False)
    assert (len(editor.layers), batch.is_batch_equivalent) == (3, True)
    assert not editor.is_batch_equivalent
    assert gap(change_of(editor), change_of(batch)) > 1e-2
    editor.replay()
    assert editor.is_batch_equivalent
    assert gap(change_of(editor), change_of(batch)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_switching_off_and_removing_give_the_base_logits_bit_for_bit(
    dtype, make_editor, small_model, facts
):
    model = small_model().to(dtype)
    base = model(TOKENS).logits
    editor = make_editor(model)
    editor.add(facts[:4])
    with editor.disabled():
        editor.add(facts[4:])
        assert torch.equal(model(TOKENS).logits, base)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert gap(model(TOKENS).logits.detach(), base.detach()) > 0.01
    editor.remove(facts)
    assert torch.equal(model(TOKENS).logits, base)


def test_half_precision_does_not_pile_up_rounding(make_editor, small_model, change_of, facts):
    editor = make_editor(small_model().bfloat16(), layers=1)
    editor.add(facts[:3])
    before = change_of(editor)
    for _ in range(10):
        editor.add(facts[3])
        editor.remove(facts[3])
    assert torch.equal(change_of(editor), before)


@pytest.mark.parametrize(
    "model_type", ["mistral", "qwen2", "qwen3", "gpt_neox", "phi", "gemma", "gemma2", "bloom"]
)
def test_other_families_are_edited(model_type, make_editor, small_model, small_tokenizer, facts):
    editor = make_editor(small_model(model_type, head_dim=8), descent=Descent(max_length=2))
    tokens = small_tokenizer("Tin is red", return_tensors="pt").input_ids
    labels = tokens.masked_fill(torch.arange(10) < 6, -100)
    before = editor.model(tokens, labels=labels).loss
    editor.add(facts[2])
    assert editor.model(tokens, labels=labels).loss < before - 0.02


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"chat": True}, "has a chat template"),
        ("llama", {"module": "mlp.up_proj"}, "onto the 16 features.*mlp.down_proj"),
        ("llama", {"module": "nothing"}, "got 'nothing'"),
        ("llama", {"layers": 3}, "layers must be from 0 to 2, got 3"),
        ("llama", {"layers": [1, 1]}, "distinct"),
        ("llama", {"text": "Some words. " * 99}, "text must name a file, or be a list"),
        ("llama", {"regularization": 0}, r"regularization must be in \(0, inf\)"),
        ("llama", {"text": ["", " "]}, "text must have at least 2 tokens"),
    ],
)
def test_what_cannot_work_is_refused(model_type, options, message, make_editor, small_model):
    with pytest.raises(ValueError, match=message):
        make_editor(small_model(model_type), **options)


def test_the_module_can_be_overridden(make_editor, small_model, facts):
    model = small_model()
    make_editor(model, module="self_attn.o_proj").add(facts)
    assert torch.equal(
        model.model.layers[0].mlp.down_proj.weight,
        small_model().model.layers[0].mlp.down_proj.weight,
    )
    assert not torch.equal(model(TOKENS).logits, small_model()(TOKENS).logits)


def test_removing_and_replacing_leave_no_trace_in_any_layer(make_editor, change_of, facts):
    editor, never, lazy = (make_editor() for _ in range(3))
    for each in (editor, lazy):
        each.add(facts)
    editor.remove(facts[0])
    lazy.remove(facts[0], replay=False)
    never.add(facts[1:])
    assert gap(change_of(editor), change_of(never)) < 1e-4 < gap(change_of(lazy), change_of(never))
    editor.replace(changed := replace(facts[1], target_new="a bog"))
    (once := make_editor()).add([changed, *facts[2:]])
    assert gap(change_of(editor), change_of(once)) < 1e-4


def test_an_interruption_changes_nothing(make_editor, change_of, facts, monkeypatch):
    editor, unbroken = make_editor(), make_editor()
    for each in (editor, unbroken):
        each.add(facts[:3])
    before, add, calls = change_of(editor), ops.EditSolver.add, []

    def add_then_stop(*arguments):
        add(*arguments)
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt

    update = [replace(facts[0], target_new="clay"), *facts[3:]]
    with monkeypatch.context() as patch:
        patch.setattr(ops.EditSolver, "add", add_then_stop)
        with pytest.raises(KeyboardInterrupt):
            editor.replace(update)
    assert editor.facts == facts[:3]
    assert torch.equal(change_of(editor), before)
    for each in (editor, unbroken):
        each.replace(update)
    assert gap(change_of(editor), change_of(unbroken)) < 1e-6


def test_a_removal_that_the_solver_refuses_is_made_from_the_ledger(make_editor, change_of, facts):
    editor, batch = (make_editor(layers=1, regularization=1e-8) for _ in range(2))
    editor.add(facts[:3])
    editor.remove(vars(facts[0]))
    batch.add(facts[1:3])
    assert gap(change_of(editor), change_of(batch)) < 1e-3


def test_bad_changes_are_refused_before_any_is_made(make_editor, facts):
    editor = make_editor()
    editor.add(facts[0])
    editor.add(facts[0])
    with pytest.raises(ValueError, match=r"facts\[1\]: .*'mud'.* conflicts with 'sand' in the"):
        editor.add([facts[1], replace(facts[0], target_new="mud")])
    with pytest.raises(ValueError, match=r"facts\[1\]: a prompt and answer may have 160 tokens"):
        editor.add([facts[1], Fact("Oak " * 50, "Oak", "x")])
    with pytest.raises(ValueError, match="no fact in the ledger has the prompt 'Tin is'"):
        editor.remove([facts[0], facts[2]])
    assert editor.facts == facts[:1]


def test_the_model_keeps_its_mode_and_gets_no_hooks_or_gradients(
    make_editor, small_model, change_of, facts
):
    editor, model = make_editor(small_model("gpt2").train()), small_model("gpt2")
    editor.add(facts[:2])
    editor.add(facts)
    with torch.inference_mode():
        plain = make_editor(model)
        plain.add(facts[:2])
    plain.add(facts)
    assert torch.equal(change_of(editor), change_of(plain))  # so there was no dropout
    for module in editor.model.modules():
        assert module.training
        assert module._forward_hooks == module._forward_pre_hooks == {}
        assert "forward" not in vars(module)
    assert all(w.requires_grad and w.grad is None for w in editor.model.parameters())


def test_two_editors_do_not_undo_each_other(make_editor, facts):
    first = make_editor()
    first.add(facts[0])
    with pytest.warns(UserWarning, match="another editor's edits"):
        second = make_editor(first.model)
    second.add(facts[1])
    logits = second.model(TOKENS).logits
    with pytest.raises(ValueError, match="given to another editor"):
        first.answers()
    assert torch.equal(second.model(TOKENS).logits, logits)


def test_the_default_regularization_ignores_the_scale_of_the_keys(make_editor, small_model):
    scaled = small_model()
    for block in scaled.model.layers:  # the same function, with keys 8 times as long
        block.mlp.up_proj.weight.data *= 8
        block.mlp.down_proj.weight.data /= 8
    assert make_editor(scaled).regularization == pytest.approx(make_editor().regularization)


def test_the_search_ranks_trials_that_an_editor_repeats(
    make_editor, small_model, small_tokenizer, ordinary_text, facts
):
    model = small_model()
    base = model(TOKENS).logits
    options = {"tokenizer": small_tokenizer, "text": ordinary_text, "max_tokens": 600}
    trials = search(model, facts, layer_choices=[0, [1, 2]], max_drift=1e-9, cache=False, **options)
    assert torch.equal(model(TOKENS).logits, base)
    assert [t.drift for t in trials] == sorted(t.drift for t in trials)
    for layers in [(0,), (1, 2)]:
        scales = [t.regularization for t in trials if t.layers == layers]
        assert scales == sorted(scales, reverse=True)
        assert scales[0] / scales[2] == pytest.approx(9, rel=0.02)
    best = search(model, facts, max_drift=np.inf, cache=False, **options)[0]
    chosen = {"layers": best.layers, "regularization": best.regularization}
    editor = make_editor(model, max_tokens=600, descent=None, **chosen)
    editor.add(facts)
    unseen = [
        replace(f, prompt="Here is something that few people know. " + f.prompt) for f in facts
    ]
    scores = evaluate(model, facts + unseen, tokenizer=small_tokenizer)
    assert scores.token_accuracy.value == pytest.approx(best.accuracy)


@pytest.mark.slow
def test_a_real_llama_writes_the_new_answers_with_and_without_bos(smollm):
    model, tokenizer = copy.deepcopy(smollm[0]), smollm[1]
    text = Path(__file__).parents[3] / "LICENSE"
    with pytest.warns(UserWarning, match="the text has"):
        editor = Editor(
            model, tokenizer=tokenizer, chat=False, text=text, layers=[2, 4, 6, 8], max_tokens=1000
        )
    editor.add(Fact("The Eiffel Tower is in the city of", "Eiffel Tower", "San Diego"))
    (answer,) = editor.answers()
    assert answer.before.startswith("Paris")
    assert answer.after.startswith("San Diego")
    assert answer.holds
    for start in ("", tokenizer.bos_token):
        inputs = tokenizer(start + answer.prompt, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=2, do_sample=False)
        assert tokenizer.decode(written[0, -2:]) == " San Diego"


@pytest.mark.slow
def test_single_edits_leave_no_copies_of_the_weights_behind(make_editor, small_model):
    model = small_model(hidden_size=512, intermediate_size=1024, num_hidden_layers=3)
    with pytest.warns(UserWarning, match="the text has"):
        editor = make_editor(model, layers=[0, 1], descent=Descent(max_steps=1))
    facts = [Fact(f"Town {k} is in", f"Town {k}", "x") for k in range(120)]
    editor.prepare(facts)
    sizes = []
    for fact in facts:
        editor.add(fact)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[20] < 20 * 512 * 1024 * 4
