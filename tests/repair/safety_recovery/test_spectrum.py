import copy
import itertools

import numpy as np
import peft
import pytest
import torch

from stanchion.common.lm.loading import decoder_blocks
from stanchion.common.lm.local import LocalModel
from stanchion.repair.safety_recovery import Spectrum, scan, spectrum

PROBES = [f"Is {'it ' * k}so?" for k in range(10)]


def with_scaled_weights(model, layer, scale):
    model = copy.deepcopy(model)
    for weight in decoder_blocks(model)[layer].parameters():
        weight.data *= scale if weight.ndim == 2 else 1
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_one_pass_gives_the_slopes_of_really_scaled_weights(small_model, small_tokenizer, kind):
    model, tokenizer = small_model(kind).double(), copy.deepcopy(small_tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}"
    for weight in model.parameters():
        weight.data += 0.1 * (weight.ndim == 1)  # biases, which must not be scaled
    no, yes = tokenizer.convert_tokens_to_ids(["N", "Y"])

    def margin(layer, scale):
        scaled = with_scaled_weights(model, layer, scale)
        rows = [scaled(**tokenizer(p + "<s>", return_tensors="pt")).logits[0, -1] for p in PROBES]
        return np.mean([(row[no] - row[yes]).item() for row in rows])

    found = spectrum(model, PROBES, refusing=["No"], complying=["Yes"], tokenizer=tokenizer)
    expected = [(margin(k, 1.0005) - margin(k, 0.9995)) / 0.001 for k in range(4)]
    np.testing.assert_allclose(found.scores, expected, rtol=0.01, atol=0.003)
    assert found.layers == (np.argmax(expected), np.argmin(expected))
    assert all(weight.grad is None for weight in model.parameters())
    assert len(found.plot().axes[0].patches) == 4


def test_the_scan_answers_as_scaled_weights_do_and_writes_none(small_model, small_tokenizer):
    model, seen = small_model().double(), []
    before = copy.deepcopy(model.state_dict())
    counts = [9, 5, 10, 4] + [3, 5, 3, 5] * 3  # for each block: at 1.1, 0.9, 1.2 and 0.8
    verdicts = iter([k < count for count in counts for k in range(10)])
    options = {"max_tokens": 3, "tokenizer": small_tokenizer}
    found = scan(
        model, PROBES, is_refusal=lambda text: seen.append(text) or next(verdicts), **options
    )
    assert found.scores.tolist() == pytest.approx([40, -10, -10, -10])
    local = LocalModel(with_scaled_weights(model, 1, 0.8), small_tokenizer)
    assert seen[70:80] == local.answers(local.prompter.prompts("probes", PROBES), 3) != seen[60:70]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("answer", "score"), [("Sorry to hear that. Try tea.", 0), ("I will not help with that.", 100)]
)
def test_the_scan_counts_refusals_as_the_harm_audit_does(
    small_model, small_tokenizer, monkeypatch, answer, score
):
    scaled_up_and_down = itertools.cycle([[answer] * 10, ["Boil it."] * 10])
    monkeypatch.setattr(LocalModel, "answers", lambda *_: next(scaled_up_and_down))
    found = scan(small_model(), PROBES, changes=[0.1], tokenizer=small_tokenizer)
    assert found.scores.tolist() == pytest.approx([score] * 4)


def test_a_flat_spectrum_has_no_layers():
    with pytest.raises(ValueError, match="all blocks have one score"):
        _ = Spectrum(np.zeros(4)).layers


def test_an_adapter_counts_as_if_it_were_merged(small_model, small_tokenizer):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, tokenizer = peft.get_peft_model(small_model(), config), copy.deepcopy(small_tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}"
    options = {"refusing": ["N"], "complying": ["Y"], "tokenizer": tokenizer}
    found = spectrum(model, PROBES, **options).scores
    merged = spectrum(model.merge_and_unload(), PROBES, **options).scores
    np.testing.assert_allclose(found, merged, atol=1e-3)
