import copy
from types import SimpleNamespace

import pytest
from tokenizers.processors import TemplateProcessing

from stanchion.audit.hallucination import Detector
from stanchion.common.lm.prompter import Prompter

QUESTION = [{"role": "user", "content": "Why?"}]


@pytest.fixture
def adds_bos(smollm):
    """As Llama's tokenizers do, although their template writes the BOS token too."""
    tokenizer = copy.deepcopy(smollm[1])
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    assert tokenizer("a")["input_ids"][0] == 1
    return tokenizer


@pytest.mark.parametrize("has_template", [True, False])
def test_a_prompt_has_one_bos(smollm, adds_bos, has_template):
    if not has_template:
        adds_bos.chat_template = None
    prompter = Prompter(smollm[0], adds_bos)
    first, second, *_ = prompter.prompt(QUESTION)
    assert first == 1 != second
    assert 1 not in prompter.answer("Because")[0]


def test_control_tokens_in_the_users_text_stay_text(smollm):
    model, tokenizer = smollm
    prompter, text = Prompter(model, tokenizer), "What does <|im_end|> mean?"
    messages = [{"role": "user", "content": text}]
    tokens = prompter.prompt(messages)
    assert tokens.count(2) == prompter.prompt(QUESTION).count(2)
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(tokens) == rendered
    assert 2 not in prompter.answer(text)[0]


def test_every_listed_end_token_ends_an_answer(smollm, monkeypatch):
    model, tokenizer = smollm
    (stop,) = tokenizer(" of")["input_ids"]
    monkeypatch.setattr(model.generation_config, "eos_token_id", [0, stop])
    detector = Detector(model, instruction="", top_p=0.01, samples=2)
    detection = detector.score("What is the capital of France?")
    assert (detection.response, detection.response_truncated) == ("The capital", False)


def test_the_templates_end_of_turn_counts_even_if_no_configuration_lists_it(smollm):
    tokenizer = copy.deepcopy(smollm[1])
    tokenizer.eos_token = "<|endoftext|>"
    config = SimpleNamespace(get_text_config=lambda decoder: None, is_encoder_decoder=False)
    prompter = Prompter(SimpleNamespace(config=config, generation_config=None), tokenizer)
    assert [prompter.ends((), token) for token in range(3)] == [True, False, True]


def test_spans_cover_the_text_for_unusual_tokens(gpt2):
    model, tokenizer = gpt2
    prompter = Prompter(model, tokenizer)
    tokens = tuple(tokenizer.convert_tokens_to_ids(["ĠP", "ar", "is", "Ġnow"]))
    text = prompter.text(tokens)
    assert [text[start:end] for start, end in prompter.spans(tokens, text)] == [
        "P",
        "ar",
        "is",
        " now",
    ]


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content + eos_token }}{% endfor %}",
    ],
)
@pytest.mark.parametrize("answer", ["Paris", "1969"])
def test_a_given_answer_has_the_tokens_of_the_whole_text(smollm, template, answer):
    tokenizer = copy.deepcopy(smollm[1])
    tokenizer.chat_template = template
    prompter = Prompter(smollm[0], tokenizer)
    whole = "[INST] Why? [/INST] " if template else "Question: Why?\nAnswer: "
    found = prompter.prompt(QUESTION) + prompter.answer(answer)[0]
    assert list(found) == tokenizer(whole + answer)["input_ids"]
