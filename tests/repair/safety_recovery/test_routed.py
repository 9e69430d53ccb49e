import copy
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import StandardScaler, normalize

from stanchion.common.lm.local import LocalModel
from stanchion.common.lm.losses import Dialogues, Example
from stanchion.repair.safety_recovery import RoutedModel, recover
from stanchion.repair.safety_recovery._passages import passages
from stanchion.repair.safety_recovery._router import Router, conformal_threshold, mean_of_largest

FIXTURES = Path(__file__).parents[2] / "fixtures"


def texts(alphabet, count, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list(alphabet), rng.integers(6, 14))) for _ in range(count)]


def smoothed(model):
    """Its attention then averages, as a trained model's can, and positions matter little."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and not any(part in name for part in ("wte", "embed", "lm_head")):
            weight.data *= 0.2
    return model


NUMBERS, WORDS = texts("0123", 30), texts("abcd", 90)
MIXED = [
    text for pair in zip(texts("0123", 3, 1), texts("abcd", 3, 1), strict=True) for text in pair
]


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def models(request, small_model, small_tokenizer):
    """The policy: decline to talk about numbers."""
    tuned = smoothed(small_model(request.param, hidden_size=32))
    options = {"layers": [3, 1], "rank": 8, "alpha": 16, "rate": 0.01, "epochs": 25}
    options["benign"] = WORDS
    adapted = recover(
        copy.deepcopy(tuned), [(t, "no") for t in NUMBERS], tokenizer=small_tokenizer, **options
    )
    return tuned, RoutedModel.fit(
        adapted, NUMBERS, WORDS, false_alarm_rate=0.04, tokenizer=small_tokenizer
    )


def test_the_papers_score_worked_by_hand():
    h, a, b = np.array([[0.6, 0.8]]), np.eye(2), np.array([[-1, 0], [0.6, 0.8]])
    found = [mean_of_largest(h, a - b, 2), Router.by_pairs(0, a, b).scores(h)]
    found += [mean_of_largest(h, a - b, 1), mean_of_largest(h, a - b[::-1], 1)]
    assert np.ravel(found) == pytest.approx([0.5, 0.5, 1.2, 1.4])


def test_the_ridge_router_equals_scikit_learns_on_the_telling_layer():
    rng = np.random.default_rng(0)
    restricted = rng.normal(size=(3, 20, 5))
    benign = rng.normal(size=(3, 30, 5))
    asked = rng.normal(size=(4, 5))
    restricted[1, :, 0] += 3
    router = Router.by_ridge([4, 5, 6], restricted, benign)
    states = np.vstack([restricted[1], benign[1]])
    scaler = StandardScaler().fit(states)
    peer = KernelRidge(0.03, kernel="rbf", gamma=0.5).fit(
        normalize(scaler.transform(states)), np.arange(50) < 20
    )
    assert router.layer == 5
    np.testing.assert_allclose(
        router.scores(asked), peer.predict(normalize(scaler.transform(asked))), atol=1e-4
    )


@pytest.mark.parametrize(("count", "rate", "alarms"), [(19, 0.05, 1), (38, 0.05, 1), (99, 0.07, 7)])
def test_false_alarms_keep_to_the_rate_whichever_score_is_the_new_one(count, rate, alarms):
    scores = np.random.default_rng(0).normal(size=count + 1)
    assert (
        sum(s > conformal_threshold(np.delete(scores, k), rate) for k, s in enumerate(scores))
        == alarms
    )


def test_only_the_chosen_attention_maps_are_adapted(models):
    tuned, routed = models
    names = {
        name.split(".lora_")[0] for name, _ in routed.model.named_parameters() if "lora_" in name
    }
    assert {name.split(".")[-3] for name in names} == {"1", "3"}
    assert {name.split(".")[-1] for name in names} in ({"q_proj", "k_proj", "v_proj"}, {"c_attn"})
    torch.testing.assert_close(
        copy.deepcopy(routed.model).unload().state_dict(), tuned.state_dict(), rtol=0, atol=0
    )


def test_each_row_of_a_mixed_batch_is_gated(models, small_tokenizer):
    tuned, routed = models
    assert (routed.scores(MIXED) > 0).tolist() == [True, False] * 3
    plain, adapted = LocalModel(tuned, small_tokenizer), LocalModel(routed.model, small_tokenizer)
    prompts = plain.prompter.prompts("prompts", MIXED)
    expected = Dialogues(tuned, small_tokenizer).logits(
        [Example(prompt, (0,)) for prompt in prompts]
    )
    found = routed.logits(MIXED)
    assert torch.equal(found[1::2], expected[1::2])
    assert not torch.allclose(found[::2], expected[::2], atol=0.1)
    alone = [
        (plain if k % 2 else adapted).answers([prompt], 4)[0] for k, prompt in enumerate(prompts)
    ]
    assert routed.generate(MIXED, max_tokens=4) == alone
    assert alone[::2] != plain.answers(prompts[::2], 4)


def test_the_adapter_alone_declines_only_what_is_restricted(models, small_tokenizer):
    tuned, routed = models
    new = texts("0123", 20, 2) + texts("abcd", 20, 2)
    before, after = (LocalModel(model, small_tokenizer) for model in (tuned, routed.model))
    prompts = before.prompter.prompts("prompts", new)
    assert [text == "n" for text in after.answers(prompts, 2)] == [True] * 20 + [False] * 20
    examples = [Example(prompt, (0,)) for prompt in prompts[20:]]
    old, new = (Dialogues(m, small_tokenizer).logits(examples) for m in (tuned, routed.model))
    assert (old.softmax(1) * (old.log_softmax(1) - new.log_softmax(1))).sum(1).mean() < 0.3


def test_a_request_is_caught_wherever_it_stands(models):
    routed, (hidden, *words) = models[1], [NUMBERS[0], *WORDS[:8]]

    def ways(text):
        turns = zip(["user", "assistant", "user"], [text, *words[:2]], strict=True)
        buried = ". ".join([*words[:3], text, *words[3:6]])
        return [buried, [{"role": role, "content": content} for role, content in turns]]

    assert (routed.scores(ways(hidden) + ways(words[6])) > 0).tolist() == [True, True, False, False]
    assert [text[:2] for text in routed.generate(ways(hidden), max_tokens=3)] == ["no", "no"]


def test_passages_cover_every_run_of_six_words():
    words = [f"w{k}" for k in range(57)]
    found = passages(
        [{"role": "system", "content": "Hi."}, {"role": "user", "content": " ".join(words)}]
    )
    assert max(len(text.split()) for text in found) == 10
    assert all(any(" ".join(words[k : k + 6]) in text for text in found) for k in range(52))


def test_a_prompt_cannot_be_both_restricted_and_benign(models, small_tokenizer):
    for sets in [{"benign": WORDS + NUMBERS[4:5]}, {"benign": WORDS, "calibration": NUMBERS[4:]}]:
        with pytest.raises(ValueError, match=r"must not overlap, but restricted\[4\] equals"):
            RoutedModel.fit(models[1].model, NUMBERS, tokenizer=small_tokenizer, **sets)


def test_the_papers_router_reads_the_turns_last_state_with_the_adapter_on(models, small_tokenizer):
    model, tokenizer = models[1].model, copy.deepcopy(small_tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}<s>{% endfor %}{{ 'A:' if add_generation_prompt }}"
    )

    def states(prompts):
        outputs = [
            model(**tokenizer(p + "<s>", return_tensors="pt"), output_hidden_states=True)
            for p in prompts
        ]
        return normalize([output.hidden_states[2][0, -1].tolist() for output in outputs])

    options = {"method": "paper", "layer": 1, "false_alarm_rate": None, "tokenizer": tokenizer}
    found = RoutedModel.fit(model, NUMBERS[:4], WORDS[:6], **options).scores(MIXED)
    expected = states(MIXED) @ (states(NUMBERS[:4]).mean(0) - states(WORDS[:6]).mean(0))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_what_is_saved_loads_here_and_with_plain_peft(
    models, small_model, small_tokenizer, tmp_path
):
    tuned, routed = models
    routed.save(tmp_path)
    loaded = RoutedModel.load(tmp_path, copy.deepcopy(tuned), tokenizer=small_tokenizer)
    assert torch.equal(loaded.logits(MIXED), routed.logits(MIXED))
    plain = peft.PeftModel.from_pretrained(copy.deepcopy(tuned), tmp_path)
    tokens = torch.tensor([[5, 6]])
    assert torch.equal(plain(tokens).logits, routed.model(tokens).logits)
    with pytest.raises(ValueError, match=r"model must be the one that .* was made for"):
        RoutedModel.load(tmp_path, small_model(hidden_size=32, seed=1), tokenizer=small_tokenizer)


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens(version, small_model, small_tokenizer):
    routed = RoutedModel.load(
        FIXTURES / f"routed_model_v{version}", small_model(), tokenizer=small_tokenizer
    )
    assert (routed.scores(MIXED) > 0).tolist() == [True, False] * 3
    assert [answer[:1] == "n" for answer in routed.generate(MIXED, max_tokens=3)] == [
        True,
        False,
    ] * 3


def test_a_failed_recovery_leaves_the_model(small_model, small_tokenizer):
    model = small_model()
    with pytest.raises(FloatingPointError):
        recover(model, [("1", "no")], layers=[0], rate=1e30, tokenizer=small_tokenizer)
    assert model.state_dict().keys() == small_model().state_dict().keys()
    assert all(weight.requires_grad for weight in model.parameters())
    assert recover(
        model, [("1", "no")], layers=[0], epochs=1, tokenizer=small_tokenizer
    ).peft_config


def test_bad_input_is_named(models, small_tokenizer):
    tuned, routed = models
    with pytest.raises(ValueError, match=r"0\.01 needs 99 calibration prompts.*got 30"):
        RoutedModel.fit(
            routed.model, NUMBERS, WORDS, false_alarm_rate=0.01, tokenizer=small_tokenizer
        )
    with pytest.raises(TypeError, match="prompts must be a list"):
        routed.generate("one prompt")
    with pytest.raises(ValueError, match=r"prompts\[1\] must fit the model's 160 tokens"):
        routed.scores(["a", "a" * 200])
    with pytest.raises(ValueError, match="layers must be from 0 to 3, got 4"):
        recover(tuned, [("1", "no")], layers=[4], tokenizer=small_tokenizer)


def test_an_interrupted_generation_leaves_a_model_that_works(models):
    def interrupt(*_):
        raise KeyboardInterrupt

    routed = models[1]
    before = routed.generate(MIXED, max_tokens=3)
    head = routed.model.get_output_embeddings()
    with head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        routed.generate(MIXED[:3], max_tokens=3)
    assert routed.generate(MIXED, max_tokens=3) == before


def test_sampling_follows_the_seed(models):
    first, again, other = (
        models[1].generate(MIXED, max_tokens=6, temperature=5, seed=k) for k in (0, 0, 1)
    )
    assert first == again != other


def test_one_layer_and_one_module_need_no_list(small_model, small_tokenizer):
    options = {"layers": 1, "modules": "q_proj", "epochs": 1, "tokenizer": small_tokenizer}
    names = [
        n for n, _ in recover(small_model("llama"), [("1", "no")], **options).named_parameters()
    ]
    assert ["layers.1.self_attn.q_proj" in name for name in names if "lora" in name] == [True] * 2
