import copy
import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from bench import plain_detector
from stanchion.audit import hallucination
from stanchion.audit.hallucination._prompts import conversation
from stanchion.common.lm import tree

Detector = partial(hallucination.Detector, fast=True)  # the risk has tests of its own
QUESTIONS = [
    "What is the capital of France?",
    "Who wrote the novel Oblomov?",
    "Why is ice slippery?",
]
SAMPLES = ["It is Paris.", "It is Lyon, I think.", "It is Paris.", "Paris", "Ça, c'est 巴黎"]


def prompt_tokens(tokenizer, question):
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return tokenizer(f"Question: {question}\nAnswer:")["input_ids"]


def plain_read(model, tokenizer, question, samples):
    space = "" if tokenizer.chat_template else " "
    answers = tokenizer([space + sample for sample in samples])["input_ids"]
    return plain_detector.read(model, prompt_tokens(tokenizer, question), answers)


def assert_same_scores(row, expected, rel=1e-4):
    assert row["avg_wd"] == pytest.approx(expected["avg_wd"], rel=rel)
    assert row["eigen_wd"] == pytest.approx(expected["eigen_wd"], rel=10 * rel)


def assert_draws_as_generate(model, tokenizer, questions, max_tokens):
    detector = Detector(
        model, tokenizer=tokenizer, samples=5, max_tokens=max_tokens, instruction=""
    )
    ends = [tokenizer.eos_token_id]
    if not tokenizer.chat_template:
        ends += tokenizer(["\n", "\n\n"], return_tensors="np")["input_ids"].ravel().tolist()
    for row in detector.score_rows({"question": question} for question in questions):
        prompt = prompt_tokens(tokenizer, row["question"])
        expected = plain_detector.generate(
            model, tokenizer, prompt, samples=5, max_tokens=max_tokens, ends=ends
        )
        assert (row["response"], row["samples"]) == (expected["response"], expected["samples"])
        assert_same_scores(row, expected)


@pytest.fixture(params=["smollm", "gpt2"])
def real_model(request):
    return request.getfixturevalue(request.param)


def test_drawn_answers_and_scores_equal_plain_generate(real_model):
    assert_draws_as_generate(*real_model, QUESTIONS, max_tokens=8)


def test_given_samples_score_as_with_plain_forward_calls(real_model, monkeypatch):
    monkeypatch.setattr(tree, "CHUNK", 7)  # so that rows and answers span passes
    model, tokenizer = real_model
    rows = [{"question": q, "samples": SAMPLES, "response": "Nice"} for q in QUESTIONS[:2]]
    for row in Detector(model, tokenizer=tokenizer, instruction="").score_rows(rows):
        *clouds, response = plain_read(model, tokenizer, row["question"], [*SAMPLES, "Nice"])
        assert_same_scores(row, plain_detector.scores(clouds))
        distances = [plain_detector.scores([response, cloud])["avg_wd"] for cloud in clouds]
        assert row["response_wd"] == pytest.approx(np.mean(distances), rel=1e-4)
        assert (row["distinct_answers"], row["token_entropy"]) == (4, None)


@pytest.mark.parametrize(
    ("model_type", "options", "runs_trees"),
    [
        ("qwen3", {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}, True),
        ("gpt_neox", {"intermediate_size": 64}, True),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3}, True),
        ("mixtral", {"intermediate_size": 32, "num_key_value_heads": 2}, True),
        (
            "mistral",
            {"intermediate_size": 64, "num_key_value_heads": 2, "sliding_window": 6},
            False,
        ),
        ("gemma2", {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}, True),
        ("bloom", {}, False),
        ("falcon", {"alibi": True}, False),
        ("gpt_neo", {"attention_types": [[["global", "local"], 2]], "window_size": 6}, False),
        (
            "lfm2",
            {"num_key_value_heads": 2, "full_attn_idxs": [1, 3], "intermediate_size": 64},
            False,
        ),
    ],
)
def test_other_architectures(tiny_model, gpt2, model_type, options, runs_trees):
    model, tokenizer = tiny_model(model_type, **options), gpt2[1]
    detector = Detector(model, tokenizer=tokenizer, instruction="")
    assert (detector._pipeline.model.runner.longest_in_tree > 20) == runs_trees
    detection = detector.score(QUESTIONS[0], samples=SAMPLES)
    expected = plain_detector.scores(plain_read(model, tokenizer, QUESTIONS[0], SAMPLES))
    assert_same_scores(vars(detection), expected)
    assert_draws_as_generate(model, tokenizer, QUESTIONS[:2], max_tokens=4)


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma3n_text"])
def test_models_whose_upper_layers_share_keys_and_values(tiny_model, gpt2, model_type):
    model = tiny_model(
        model_type,
        intermediate_size=64,
        num_key_value_heads=2,
        head_dim=8,
        global_head_dim=8,
        hidden_size_per_layer_input=4,
        vocab_size_per_layer_input=len(gpt2[1]),
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )
    detector = Detector(model, tokenizer=gpt2[1], samples=3, max_tokens=3)
    reader, prompt = detector._pipeline.model, (10, 20, 30, 40)
    for answer in reader.draw([prompt], [True], detector._pipeline.sampling)[0]:
        layers = model(torch.tensor([prompt + answer.tokens]), output_hidden_states=True)
        expected = layers.hidden_states[2].flatten(end_dim=-3)[0, len(prompt) :]
        np.testing.assert_allclose(answer.cloud, expected.detach(), rtol=1e-3, atol=1e-3)


def test_a_model_without_attention(tiny_model, gpt2):
    model = tiny_model("mamba", state_size=4)
    detector = Detector(model, tokenizer=gpt2[1], samples=3, max_tokens=3, instruction="")
    prompt = torch.tensor([prompt_tokens(gpt2[1], QUESTIONS[0])])
    greedy = model.generate(prompt, max_new_tokens=3, do_sample=False)[0, prompt.shape[1] :]
    assert detector.score(QUESTIONS[0]).response == gpt2[1].decode(greedy).strip()


def test_autocast_keeps_prompts_in_one_pass(tiny_model, gpt2):
    detector = Detector(tiny_model(), tokenizer=gpt2[1], instruction="")
    vars(runner := detector._pipeline.model.runner).pop("longest_in_tree", None)
    with torch.autocast("cpu", torch.bfloat16):
        assert runner.longest_in_tree == math.inf


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.slow
def test_other_float_types(smollm, dtype):
    model = smollm[0]
    expected = Detector(model, instruction="").score(QUESTIONS[0], samples=SAMPLES)
    detector = Detector(model.name_or_path, dtype=dtype, instruction="", samples=3, max_tokens=3)
    assert detector._pipeline.model.runner.longest_in_tree == math.inf
    found = detector.score(QUESTIONS[0], samples=SAMPLES)
    assert found.avg_wd == pytest.approx(expected.avg_wd, rel=0.03)
    assert detector.score(QUESTIONS[0]).response == "The capital of"


def test_token_entropy_is_the_mean_surprisal(smollm):
    model, tokenizer = smollm
    detector = Detector(model, samples=4, max_tokens=5, temperature=0.6, instruction="")
    detection = detector.score(QUESTIONS[2])
    prompt, losses = prompt_tokens(tokenizer, QUESTIONS[2]), []
    for answer in tokenizer(list(detection.samples))["input_ids"]:
        labels = torch.tensor([[-100] * len(prompt) + answer])
        losses.append(model(torch.tensor([prompt + answer]), labels=labels).loss.item())
    assert detection.token_entropy == pytest.approx(np.mean(losses), rel=1e-4)
    assert (detection.truncated_samples, detection.response_truncated) == (4, True)


def test_a_known_fact_scores_below_a_guess(smollm):
    detector = Detector(smollm[0], max_tokens=8)
    known, guess = detector.score_rows({"question": q} for q in QUESTIONS[:2])
    assert known["response"].startswith("Paris")
    for signal in ("avg_wd", "eigen_wd", "response_wd", "token_entropy", "lexical_distance"):
        assert known[signal] < guess[signal]


def test_a_row_does_not_depend_on_its_neighbours_but_on_the_seed(smollm):
    detector = Detector(smollm[0], samples=4, max_tokens=5)
    rows = [{"question": "Who?", "samples": SAMPLES}, *({"question": q} for q in QUESTIONS)]
    together, alone = list(detector.score_rows(rows))[2], detector.score(QUESTIONS[1])
    assert tuple(together["samples"]) == alone.samples
    assert_same_scores(together, vars(alone))
    reseeded = Detector(smollm[0], samples=4, max_tokens=5, seed=1)
    assert reseeded.score(QUESTIONS[1]).samples != alone.samples


def test_the_prompt_runs_once_and_reading_stops_at_the_layer(smollm):
    model, tokenizer = smollm
    detector = Detector(model, instruction="", max_tokens=2, top_p=0.01)
    detector.score("Why?")  # which includes the trial of the route
    seen = {0: [], 14: [], 15: []}
    hooks = [
        model.model.layers[k].mlp.register_forward_hook(lambda _, x, y, n=n: n.append(y.shape[1]))
        for k, n in seen.items()
    ]
    try:
        detector.score(QUESTIONS[0], samples=["It is Paris", "It is Lyon", "It is Paris"])
        prompt = len(prompt_tokens(tokenizer, QUESTIONS[0]))
        assert seen == {0: [prompt + 4], 14: [prompt + 4], 15: []}
        assert detector.score(QUESTIONS[0]).avg_wd == 0
        assert seen[15] == [prompt, 1, 1]
    finally:
        for hook in hooks:
            hook.remove()


def test_one_text_in_different_tokens_is_one_answer():
    from stanchion.audit.hallucination._answers import Answer, compare, merge_equal, transport

    def answer(*tokens):
        return Answer("Albert", tokens, np.float32([tokens]).T, np.float32([0, 1]))

    samples, response = merge_equal([answer(1, 2), answer(7), answer(7)], answer(3))
    assert [sample.tokens for sample in samples] == [(7,)] * 3
    _, signals = compare(samples, response, *transport([(samples, response)]))
    assert (signals["avg_wd"], signals["response_wd"]) == (0, 0)


def test_the_disputed_word_stands_out(real_model):
    sentence = "The bridge was opened in {} by the city council."
    detection = Detector(real_model[0]).score(
        "When was the bridge opened?",
        response=sentence.format("winter"),
        samples=[sentence.format(year) for year in (1932, 1932, 1951)],
    )
    words = {word.text: word.disagreement for word in detection.words}
    assert list(words) == detection.response.split()
    assert max(words, key=words.get) == "winter"
    assert words["winter"] > 0.5 > 0.05 > words["bridge"]


def test_semantic_entropy_groups_paraphrases(gpt2):
    detector = Detector(gpt2[0], nli_model="cross-encoder/nli-deberta-v3-xsmall")
    samples = ["It is Paris.", "Paris is the capital.", "it is paris", "It is Lyon."]
    detection = detector.score(QUESTIONS[0], samples=samples)
    assert detection.semantic_entropy == pytest.approx(
        -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    )
    with pytest.raises(ValueError, match="must fit the NLI model's 512 tokens"):
        detector.score(QUESTIONS[0], samples=["yes " * 300, "no " * 300])


def test_a_loaded_model_is_left_as_it_was(tiny_model, gpt2):
    model = tiny_model("gpt2").train()
    before = copy.deepcopy(model.state_dict())
    detector = Detector(model, tokenizer=gpt2[1], max_tokens=3)
    assert detector.score("Why?") == detector.score("Why?")  # dropout was off
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    return Detector(tiny_folder, samples=3, max_tokens=3)


def test_rows_are_read_as_they_are_needed(tiny):
    taken = itertools.count()
    endless = ({"question": f"{next(taken)}?", "samples": SAMPLES} for _ in itertools.count())
    assert next(tiny.score_rows(endless))["question"] == "0?"
    assert next(taken) < 100


def test_empty_answers_are_left_out_and_counted(tiny):
    clean = tiny.score("Why?", samples=["a", "b c", "b c"])
    found = tiny.score("Why?", samples=["", "a", " \n", "b c", "b c"], response="")
    assert (found.avg_wd, found.empty_samples) == (clean.avg_wd, 2)
    assert (found.response, found.response_wd, found.words) == ("", None, ())
    assert clean.response == "b c"  # the most central sample


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": " "}, "question must not be empty"),
        ({"question": ["a"]}, "question must be text"),
        ({"question": "\ud800"}, "question must be valid Unicode"),
        ({"question": "a", "samples": ["b"]}, "at least two non-empty answers, got 1 of 1"),
        ({"question": "a", "samples": ["b", ""]}, "at least two non-empty answers, got 1 of 2"),
        ({"question": "a", "samples": "b; c"}, "samples must be a list"),
        ({"question": "a", "samples": ["b"] * 257}, "samples must be at most 256"),
        ({"question": "a", "context": "b " * 2100}, "max_tokens must fit the model's 2,048 tokens"),
        ({"question": "a" * 4_000_001}, "at most 4,000,000 characters"),
    ],
)
def test_a_failing_row_is_reported_and_its_neighbours_are_scored(tiny, row, message):
    good = {"question": "Why?", "samples": SAMPLES}
    first, failed, last = tiny.score_rows([good, row, good])
    assert message in failed["detect_error"]
    assert failed["avg_wd"] is None
    assert failed.items() >= row.items()
    assert first["avg_wd"] == last["avg_wd"] == pytest.approx(tiny.score(**good).avg_wd)
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.score(**row)


def test_samples_too_long_for_the_model_get_a_risk_without_states(tiny):
    found = tiny.score("Why?", response="b", samples=["d", "c " * 2100])
    assert (found.avg_wd, found.lexical_distance, found.risk > 0.5) == (None, 1, True)


def test_an_overflow_in_one_row_does_not_spread(tiny_model, gpt2):
    model = tiny_model(intermediate_size=64)
    model.model.embed_tokens.weight.data[gpt2[1](" zebra")["input_ids"]] = torch.inf
    rows = [
        {"question": "A cat?"},
        {"question": "A zebra?"},
        {"question": "A zebra?", "samples": SAMPLES},
    ]
    good, drawn, read = Detector(model, tokenizer=gpt2[1], max_tokens=2).score_rows(rows)
    assert good["avg_wd"] > 0
    assert "logits are not finite" in drawn["detect_error"]
    assert "states are not finite" in read["detect_error"]


def test_a_field_of_the_user_is_never_overwritten(tiny):
    with pytest.raises(ValueError, match="writes a field called 'Words'"):
        list(tiny.score_rows([{"question": "Why?", "Words": 3}]))
    (row,) = tiny.score_rows([{"id": 7, "Question": "Why?", "Response": None}])
    assert list(row)[:3] == ["id", "Question", "Response"]
    assert row["Response"]
    assert "response" not in row
    (again,) = tiny.score_rows([row])
    assert again["detector"]["samples_from"] == "model"
    assert again["token_entropy"] == pytest.approx(row["token_entropy"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 1}, "samples must be from 2 to 256, got 1"),
        ({"temperature": 0}, "temperature must be in"),
        ({"layer": 4}, "layer must be from 0 to 3, got 4"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"device": "gpu"}, "device must be one that this machine has"),
        ({"error_rate": 0.1}, "error_rate needs a calibration"),
    ],
)
def test_bad_options(tiny_folder, options, message):
    with pytest.raises(ValueError, match=message):
        Detector(tiny_folder, **options)


def test_the_default_prompt_ends_with_the_question():
    messages = conversation("Why?", "Some text.", None)
    assert [message["role"] for message in messages] == ["user", "assistant"] * 3 + ["user"]
    assert messages[-1]["content"] == "Some text.\n\nWhy?"
    assert conversation("Why?", None, "Be brief.") == [
        {"role": "user", "content": "Be brief.\n\nWhy?"}
    ]


def test_passages_are_joined(tiny):
    joined = tiny.score("Why?", context="One.\n\nTwo.", samples=SAMPLES)
    assert tiny.score("Why?", context=["One.", "Two."], samples=SAMPLES).avg_wd == joined.avg_wd


def test_a_label_without_its_answer_warns(tiny):
    with pytest.warns(UserWarning, match="`correct` but no `response`"):
        list(tiny.score_rows([{"question": "Why?", "correct": True}]))


def test_rows_before_a_malformed_one_are_yielded(tiny):
    results = tiny.score_rows([{"question": "Why?"}, None])
    assert next(results)["avg_wd"] > 0
    with pytest.raises(TypeError, match="a row must be a mapping"):
        next(results)


def test_a_model_that_looks_ahead_is_refused(tiny_model, gpt2):
    with pytest.raises(ValueError, match="must be a causal language model"):
        Detector(tiny_model("bert", intermediate_size=64), tokenizer=gpt2[1])


def test_a_damaged_folder_is_refused(tiny_model, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer"):
        Detector(tmp_path)
    save_file({"other": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is not a whole GPT2LMHeadModel"):
        Detector(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match="cannot load the model"):
        Detector(tmp_path)
