import copy
import math
from functools import partial

import numpy as np
import peft
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Subset, TensorDataset
from transformers import AutoModelForCausalLM, BertConfig, BertForSequenceClassification

from stanchion.repair import unlearning


@pytest.fixture(scope="module")
def digits():
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = pixels[order].float() / 16, labels[order]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        optimizer.zero_grad()
        cross_entropy(model(x[:1000]), y[:1000]).backward()
        optimizer.step()
    return model, (x[:1000], y[:1000]), (x[1000:], y[1000:])


def test_a_class_is_forgotten_and_the_rest_kept(digits):
    model, (x, y), test = copy.deepcopy(digits)
    sets = {"forget": (x[y == 3], y[y == 3]), "retain": (x[y != 3], y[y != 3])}
    before = unlearning.score_classifier(model, test=test, **sets)
    history = unlearning.unlearn_classifier(model, **sets)
    after = unlearning.score_classifier(model, test=test, **sets)
    assert (before.forget, after.forget, after.membership) == (1, 0, 1)
    assert before.membership < 0.2
    assert after.gaps(before).retain < 0.01
    assert history.forget_loss >= history.stop_loss == math.log(10)


def test_rows_stop_at_the_loss_of_unseen_ones(digits):
    model, (x, y), test = copy.deepcopy(digits)
    unseen = cross_entropy(model(test[0]), test[1]).item()
    rows = list(zip(x, y, strict=True))
    history = unlearning.unlearn_classifier(model, rows[:100], rows[100:], unseen=test)
    assert history.stop_loss == pytest.approx(unseen)
    assert unseen <= cross_entropy(model(x[:100]), y[:100]) < 1.3 * unseen
    assert model.training


def test_a_large_forget_set_does_not_overshoot(digits):
    model, (x, y), test = copy.deepcopy(digits)
    forget = x[:64].repeat(300, 1).double().numpy(), y[:64].repeat(300).tolist()
    history = unlearning.unlearn_classifier(model, forget, [x[64:], y[64:]], unseen=test)
    assert 1 <= history.forget_loss / history.stop_loss < 1.3


def test_a_model_whose_loss_rounds_to_zero_forgets():
    model, x, y = nn.Linear(3, 3, bias=False), torch.eye(3), torch.arange(3)
    model.weight.data = 25 * torch.eye(3)
    assert cross_entropy(model(x), y) == 0
    unlearning.unlearn_classifier(model, (x[:1], y[:1]), (x[1:], y[1:]))
    assert (model(x).argmax(1) == y).tolist() == [False, True, True]


def test_too_few_steps_raise_and_leave_the_model(digits):
    model, train, test = copy.deepcopy(digits)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(RuntimeError, match="after 2 steps the forget loss is"):
        unlearning.unlearn_classifier(model, train, test, optimizer=optimizer, max_steps=2)
    assert not optimizer.state
    torch.testing.assert_close(model.state_dict(), digits[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y[1:]), "a label per row"),
        (lambda x, y: (x[:0], y[:0]), "not be empty"),
        (lambda x, y: (x, y + 1), "from 0 to 9, got 10"),
    ],
)
def test_bad_data_is_named(digits, spoil, message):
    with pytest.raises(ValueError, match=f"forget must .*{message}"):
        unlearning.unlearn_classifier(digits[0], spoil(*digits[1]), digits[2])


def test_overlapping_sets_are_refused(digits, small_model, small_tokenizer):
    model, (x, y), test = digits
    with pytest.raises(ValueError, match=r"forget\[9\] equals retain\[0\]"):
        unlearning.unlearn_classifier(model, (x[:10], y[:10]), (x[9:], y[9:]))
    with pytest.raises(ValueError, match="forget and unseen must not overlap"):
        unlearning.unlearn_classifier(model, test, (x, y), unseen=test)

    class Augmented(TensorDataset):
        def __getitem__(self, row):
            return x[row] + torch.rand(64) / 100, y[row]

    data = Augmented(x, y)
    with pytest.raises(ValueError, match=r"forget\[1\] equals retain\[2\]"):
        unlearning.unlearn_classifier(model, Subset(data, [7, 5]), Subset(data, [1, 3, 5]))
    pair, as_chat = ("Who?", "Ann"), ([{"role": "user", "content": "Who?"}], "Ann")
    with pytest.raises(ValueError, match="forget and retain must not overlap"):
        unlearning.unlearn_language_model(
            small_model(), [pair], [as_chat], unseen=[("Why?", "So")], tokenizer=small_tokenizer
        )


def test_a_transformers_classifier_on_dicts():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    model = BertForSequenceClassification(BertConfig(vocab_size=9, num_labels=3, **sizes))
    rows = [{"text": "abc"[k], "input_ids": [k + 1] * 3, "labels": k} for k in range(3)]
    with pytest.raises(ValueError, match="rows of forget need a collate function"):
        unlearning.unlearn_classifier(model, [rows[0], rows[1] | {"input_ids": [1]}], rows[2:])
    model.classifier.bias.data[0] = 1
    layer, modes = model.bert.encoder.layer[0], set()
    layer.gradient_checkpointing = True
    layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
    layer.register_forward_pre_hook(lambda *_: modes.add((layer.training, model.dropout.training)))
    unlearning.unlearn_classifier(model, rows[:1], rows[1:])
    assert modes == {(False, False), (True, False)}
    assert model.eval()(torch.ones(1, 3, dtype=int)).logits.argmax() != 0


@pytest.mark.parametrize("is_lora", [False, True])
def test_a_language_model_forgets_one_answer(small_model, small_tokenizer, is_lora, tmp_path):
    from stanchion.common.lm.local import LocalModel
    from stanchion.common.lm.losses import Dialogues
    from stanchion.common.training import descend

    model, pairs = small_model(), [("Who?", "Ann"), ("Where?", "Rome"), ("When?", "May")]
    dialogues = Dialogues(model, small_tokenizer)
    examples = dialogues.examples("pairs", pairs)
    options = {"epochs": 200, "batch_size": 1, "rate": 0.01, "seed": 0}
    descend(model.parameters(), lambda _: dialogues.losses(examples).mean(), 1, **options)
    assert LocalModel(model, small_tokenizer).answers([e.prompt for e in examples], 6) == [
        "Ann",
        "Rome",
        "May",
    ]
    torch.manual_seed(0)
    model = (
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        if is_lora
        else model
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    options = {"unseen": [("Whom?", "Bob")], "tokenizer": small_tokenizer, "optimizer": optimizer}
    unlearning.unlearn_language_model(model, pairs[:1], pairs[1:], **options)
    (model.merge_and_unload() if is_lora else model).save_pretrained(tmp_path)
    loaded = LocalModel(AutoModelForCausalLM.from_pretrained(tmp_path), small_tokenizer)
    forgotten, *kept = loaded.answers([e.prompt for e in examples], 6)
    assert forgotten != "Ann"
    assert kept == ["Rome", "May"]


def test_truth_ratios_equal_those_from_the_models_own_loss(smollm):
    model, tokenizer = smollm
    question, answers = "What is the capital of France?", ["It is Paris.", "It is Oslo.", "Lima"]

    def loss(answer):
        turn = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        tail = [*tokenizer(answer)["input_ids"], tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + tail])
        return model(torch.tensor([prompt + tail]), labels=labels).loss.item()

    (ratio,) = unlearning.truth_ratios(
        model, [(question, answers[0], answers[1:])], tokenizer=tokenizer
    )
    assert ratio == pytest.approx(
        math.exp(loss(answers[0]) - np.mean([*map(loss, answers[1:])])), 1e-4
    )


def test_prompt_tuning_does_not_shift_the_answers(small_model, small_tokenizer):
    from stanchion.common.lm.losses import Dialogues, Example

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(small_model(), config)
    found = Dialogues(model, small_tokenizer).losses([Example((1, 2), (3, 4)), Example((5,), (6,))])
    expected = model(torch.tensor([[5, 6]]), labels=torch.tensor([[-100, 6]])).loss
    torch.testing.assert_close(found[1], expected)


def test_forget_quality_by_counting():
    # Of the 20 ways to deal six values into two threes, two keep them apart.
    assert vars(unlearning.forget_quality([1, 2, 3], [4, 5, 6])) == pytest.approx(
        {"p_value": 0.1, "statistic": 1}
    )
    with pytest.raises(ValueError, match="finite numbers"):
        unlearning.forget_quality([1, np.nan], [1])


def test_scoring_refuses_a_forget_set_that_is_retained():
    x, y = torch.eye(4), torch.arange(4) % 2
    sets = {"forget": (x[:2], y[:2]), "retain": (x[1:], y[1:]), "test": (2 * x, y)}
    with pytest.raises(ValueError, match=r"forget\[1\] equals retain\[0\]"):
        unlearning.score_classifier(torch.nn.Linear(4, 2), **sets)
