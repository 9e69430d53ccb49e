import copy
import gzip
import itertools

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

from bench import plain_targets
from stanchion.repair.editing import Descent, Fact, Locator
from stanchion.repair.editing._prompts import Encoder
from stanchion.repair.editing._wordings import PREFIX


def gap(ours, expected):
    return np.linalg.norm(ours - np.asarray(expected)) / np.linalg.norm(expected)


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    processor = TemplateProcessing(single=template, special_tokens=[("<s>", 0)])
    tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


def keys_of(model, tokens, layer):
    caught = []
    site = model.model.layers[layer].mlp.down_proj
    with site.register_forward_pre_hook(lambda _, x: caught.append(x[0][0])), torch.no_grad():
        model(torch.tensor([tokens]))
    return caught[0].double().numpy()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("layers", [[1], [0, 2]])
@pytest.mark.parametrize("template", ["$A", "<s> $A"])
def test_targets_equal_the_plain_loop(
    model_type, layers, template, small_model, small_tokenizer, facts
):
    model, tokenizer = small_model(model_type), with_template(small_tokenizer, template)
    # Some facts stop at once, some midway, and some reach the limit on the length.
    descent = Descent(max_steps=6, tol=24, step_length=0.2, max_length=0.7)
    ours = Locator(model, tokenizer=tokenizer, layers=layers).targets(facts, descent=descent)
    plain = [plain_targets.shifts(model, tokenizer, fact, layers, descent) for fact in facts]
    assert gap(ours.shifts, torch.stack(plain)) < 1e-3


@pytest.mark.slow
def test_targets_equal_the_plain_loop_on_gpt2(gpt2):
    facts = [
        Fact("The Space Needle is in", "Space Needle", "New York City"),
        Fact("Paris is the capital of", "Paris", "Peru"),
    ]
    locator = Locator(gpt2[0], tokenizer=gpt2[1])
    plain = [plain_targets.shifts(*gpt2, fact, locator.layers, Descent()) for fact in facts]
    assert locator.layers == (0, 1, 2, 3, 4, 5, 6)
    assert gap(locator.targets(facts).shifts, torch.stack(plain)) < 1e-3


def test_batch_mates_padding_side_and_a_closing_token_change_nothing(
    small_model, small_tokenizer, facts
):
    model, other = small_model(), with_template(small_tokenizer, "$A <s>")
    other.padding_side, other.pad_token = "left", "<s>"
    together = Locator(model, tokenizer=small_tokenizer)
    alone = Locator(model, tokenizer=other)
    for method in (Locator.targets, Locator.keys):
        readings, expected = [method(alone, fact) for fact in facts], method(together, facts)
        for name, array in vars(expected).items():
            assert gap(np.concatenate([getattr(r, name) for r in readings]), array) < 1e-3


@pytest.mark.parametrize("template", ["$A", "<s> $A"])
def test_keys_are_read_at_the_subjects_last_token(template, small_model, small_tokenizer):
    model, tokenizer = small_model(), with_template(small_tokenizer, template)
    fact = Fact("Ulmer is not Ulm, so Ulm is", "Ulm", "far")
    (ours,) = Locator(model, tokenizer=tokenizer, layers=[0, 2]).keys(fact).keys
    texts = [tokenizer(prefix + "Ulmer is not Ulm").input_ids for prefix in ("", PREFIX)]
    expected = [[keys_of(model, t, layer)[-1] for t in texts] for layer in (0, 2)]
    assert gap(ours, expected) < 1e-5


def test_moments_are_the_mean_over_the_budget_of_an_endless_text(
    small_model, small_tokenizer, ordinary_text
):
    model = small_model(intermediate_size=600)  # over one strip of the triangle
    locator = Locator(model, tokenizer=small_tokenizer, layers=1)
    with pytest.warns(UserWarning, match="the text has 400 tokens; with under 6,000"):
        (moment,) = locator.moments(itertools.cycle(ordinary_text), max_tokens=400, cache=False)
    tokens = small_tokenizer("\n".join(ordinary_text)).input_ids[:400]
    keys = np.concatenate([keys_of(model, tokens[k : k + 160], 1) for k in range(0, 400, 160)])
    expected = keys.T @ keys / 400
    expected += 600 / 400 * np.median(expected.diagonal()) * np.eye(600)
    assert gap(moment, expected) < 1e-4


def test_every_form_of_a_text_gives_the_same_moments(
    small_model, small_tokenizer, ordinary_text, tmp_path, write_rows
):
    locator = Locator(small_model(), tokenizer=small_tokenizer, layers=0)
    (tmp_path / "a.txt").write_bytes(("\ufeff" + " \r\n\r\n".join(ordinary_text)).encode())
    (tmp_path / "b.md.gz").write_bytes(gzip.compress("\n".join(ordinary_text).encode()))
    (tmp_path / "c.csv").write_text("\n".join(["Text", *ordinary_text]))
    write_rows([{"text": "\n".join(ordinary_text[:5])}, {}, {"text": "\n".join(ordinary_text[5:])}])
    expected = locator.moments(ordinary_text, cache=False)
    for path in tmp_path.iterdir():
        assert np.array_equal(locator.moments(path, cache=False), expected), path.name


def test_the_cache_is_keyed_by_the_weights_and_the_text(
    small_model, small_tokenizer, ordinary_text, tmp_path
):
    def passes_for(model, text):
        locator, calls = Locator(model, tokenizer=small_tokenizer), []
        with model.register_forward_pre_hook(lambda *_: calls.append(1)):
            moments = locator.moments(text, cache=tmp_path)
        assert np.array_equal(moments, locator.moments(text, cache=False))
        return len(calls)

    nudged = small_model()
    nudged.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1e-6
    assert passes_for(small_model(), ordinary_text) > 0
    assert passes_for(small_model(), ordinary_text) == 0
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    next(tmp_path.iterdir()).write_bytes(b"damaged")
    assert passes_for(small_model(), ordinary_text) > 0
    assert passes_for(small_model(), ordinary_text[1:]) > 0
    assert passes_for(nudged, ordinary_text) > 0


@pytest.mark.parametrize(
    ("prompt", "answer", "written"),
    [
        ("Tin is", "red", " red"),
        ("Tin costs $", "5", "5"),
        ('Tin is called "', "red", "red"),
        ("Tin is a metal", ", not a gas", ", not a gas"),
        ("Tin runs on", ".NET", " .NET"),
        ("Tin is (", "(so)", "(so)"),  # GPT-2 has one token for " (("
        ("东京塔建于", "1958年", "1958年"),
        ("서울은", "도시", " 도시"),
    ],
)
def test_an_answer_follows_the_prompts_own_tokens(prompt, answer, written, gpt2):
    line = Encoder(*gpt2).line(prompt, answer)
    assert list(line.before + line.after) == gpt2[1](prompt).input_ids
    assert gpt2[1].decode(line.answer) == written
