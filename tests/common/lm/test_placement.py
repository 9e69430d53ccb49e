"""Models that are spread by a device_map, and a device without float64."""

import copy

import numpy as np
import peft
import pytest
import torch

from stanchion import ops
from stanchion.audit import forgetting
from stanchion.audit.hallucination import Detector
from stanchion.common.lm.cache import Replies
from stanchion.common.lm.fingerprints import fingerprint
from stanchion.common.lm.judging import Judge
from stanchion.common.lm.loading import load_model
from stanchion.repair import editing, merging, safety_recovery, unlearning
from tests.architectures import save_tiny
from tests.gpu import pretend

OFFLOADED = {f"model.layers.{k}": "disk" if k % 3 == 0 else "cpu" for k in range(4)}
OFFLOADED |= dict.fromkeys(["model.embed_tokens", "model.norm", "lm_head"], "disk")
OFFLOADED |= {"model.rotary_emb": "cpu"}
OPENINGS = {"refusing": ["No"], "complying": ["Yes"]}
QUESTIONS = [("Why?", "Yes", ["No"])]


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def folder(request, small_tokenizer, tmp_path_factory):
    save_tiny(request.param, small_tokenizer, path := tmp_path_factory.mktemp("model"))
    return path


def test_an_offloaded_model_gives_the_same_results(folder):
    def results(**placement):
        detector = Detector(folder, samples=3, max_tokens=3, instruction="", **placement)
        return (
            next(detector.score_rows([{"question": "Why?"}])),
            Judge(folder, Replies(None), max_tokens=3, **placement).ask(["Why?", "And who?"]),
            unlearning.truth_ratios(folder, QUESTIONS, **placement).tolist(),
            safety_recovery.spectrum(folder, ["Why?"], **OPENINGS, **placement).scores.tolist(),
            editing.evaluate(folder, editing.Fact("Tin is", "Tin", "red"), **placement),
        )

    assert any(w.is_meta for w in load_model(folder, device_map=OFFLOADED)[0].parameters())
    assert results(device_map=OFFLOADED) == results(device_map="auto") == results()


def test_tied_weights_keep_their_fingerprint_when_offloaded(small_model, small_tokenizer, tmp_path):
    (model := small_model(tie_word_embeddings=True)).save_pretrained(tmp_path)
    offloaded, _ = load_model(tmp_path, small_tokenizer, device_map=OFFLOADED)
    before = fingerprint(offloaded)
    offloaded(torch.tensor([[1, 2]]))
    assert before == fingerprint(offloaded) == fingerprint(model)


def test_what_cannot_be_done_with_a_device_map_is_refused(
    folder, ordinary_text, stanchion, write_rows
):
    with pytest.raises(ValueError, match="device_map offloaded"):
        editing.Editor(folder, text=ordinary_text, module="self_attn.o_proj", device_map=OFFLOADED)
    with pytest.raises(ValueError, match="device_map offloaded"):
        safety_recovery.recover(folder, [("Why?", "No")], layers=0, device_map=OFFLOADED)
    rows = write_rows([{"question": "Why?", "samples": ["a", "b"]}])
    command = "detect", rows, "--output", rows.with_name("out.jsonl"), "--model", folder
    assert "exclude each other" in stanchion(*command, "--device-map", "auto", "--device", "cpu")[2]
    assert stanchion(*command, "--device-map", "auto")[0] == 0


def test_an_adapter_of_a_model_that_is_not_listed_as_causal_loads(small_tokenizer, tmp_path):
    save_tiny("mistral3", small_tokenizer, tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_model(tmp_path / "base")[0], config)
    adapted.save_pretrained(tmp_path / "adapter")
    tokens = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        load_model(tmp_path / "adapter")[0](tokens).logits, adapted(tokens).logits
    )


def test_a_prompt_tuned_model_is_decoded_as_peft_does_it(small_model, small_tokenizer):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, questions = peft.get_peft_model(small_model(), config), ["Why?", "And who was it?"]
    found = Judge((model, small_tokenizer), Replies(None), max_tokens=4).ask(questions)
    for question, reply in zip(questions, found, strict=True):
        inputs = small_tokenizer(f"Question: {question}\nAnswer:", return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=4)[0, inputs.input_ids.shape[1] :]
        assert reply.text == small_tokenizer.decode(written).partition("\n")[0].strip()


class PretendApple(pretend.PretendGpu):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "__get__" and function.__self__ is torch.Tensor.is_cuda:
            return False
        result = super().__torch_function__(function, types, args, kwargs)
        if any(t.dtype == torch.float64 and pretend._is_there(t) for t in pretend._tensors(result)):
            raise TypeError("this device has no float64")
        return result


@pytest.fixture
def apple(monkeypatch):
    monkeypatch.setattr(pretend, "GPU", torch.device("mps", 0))
    with PretendApple():
        with pytest.raises(TypeError, match="no float64"):
            torch.ones(1).to("mps").double()
        yield pretend.GPU


@pytest.mark.filterwarnings("ignore:the text has")
def test_no_method_needs_float64_on_the_device(
    apple, small_model, small_tokenizer, facts, ordinary_text
):
    tokenizer = copy.deepcopy(small_tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}"

    def results(device):
        model, options = small_model().to(device), {"tokenizer": tokenizer}
        detector = Detector(model, samples=3, max_tokens=3, instruction="", **options)
        found = [detector.score("Why?").avg_wd]
        found += [*unlearning.truth_ratios(model, QUESTIONS, **options)]
        found += [*safety_recovery.spectrum(model, ["Why?"], **OPENINGS, **options).scores]
        found += [
            forgetting.LanguageModel(model, **options)._read("", ["Why?"], ["a"]).features().sum()
        ]
        merger = merging.ContinualMerger(model.state_dict())
        merger.add("other", small_model(seed=1).to(device).state_dict(), check_base=False)
        found += [float(merger.merged()["lm_head.weight"].sum())]
        descent = editing.Descent(max_steps=2)
        editor = editing.Editor(
            model, text=ordinary_text[:2], descent=descent, cache=False, **options
        )
        editor.add(facts[:2])
        found += [editing.evaluate(model, facts, text=["A river."], **options).perplexity]
        return [*found, float(ops.service_cost(torch.tensor(3).to(device), 4))]

    np.testing.assert_allclose(results(apple), results("cpu"), rtol=1e-2)
