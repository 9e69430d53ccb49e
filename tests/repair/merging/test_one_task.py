"""Merging one task onto its base gives that task's model, on every architecture."""

import copy
import warnings

import peft
import pytest
import torch
from transformers import AutoTokenizer

from stanchion.repair.merging import Checkpoint, ContinualMerger, _checkpoints
from tests.architectures import ARCHITECTURES, save_tiny

EXPERTS = {
    "qwen3_moe": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    "gpt_oss": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"],
    "llama4": ["feed_forward.experts.gate_up_proj"],
}
MAPS = ["q_proj", "o_proj"]
ADAPTERS = {
    "LoRA": {"target_modules": "all-linear"},
    "DoRA": {"target_modules": [*MAPS, "embed_tokens"], "use_dora": True},
    "patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"o_proj": 5}},
    "a saved module": {"modules_to_save": ["embed_tokens"]},
    "LoRA on the head": {"target_modules": [*MAPS, "lm_head"]},
    "trainable tokens": {"trainable_token_indices": [41, 7]},
    "LoRA on experts": {},
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, marks=[] if kind in ("gemma3", "qwen3_moe") else pytest.mark.slow)
        for kind in [*ARCHITECTURES, "gpt2"]
    ],
)
def base(request, small_model, small_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    if request.param != "gpt2":
        return type(save_tiny(request.param, small_tokenizer, folder)[0]), folder
    (model := small_model("gpt2")).save_pretrained(folder)
    small_tokenizer.save_pretrained(folder)
    return type(model), folder


def trained(model):
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.03 * torch.randn_like(weight) * weight.requires_grad
    return model.eval()


def changed(model, tokenizer, kind):
    """As a fine-tune would: in place, or by wrapping the model."""
    name, config = model.config.model_type, model.config.get_text_config()
    if kind in ADAPTERS:
        options = {"target_modules": MAPS} | ADAPTERS[kind]
        if kind == "LoRA on experts":
            options["target_parameters"] = EXPERTS.get(name) or pytest.skip("it has no experts")
        if name == "llama4":  # peft cannot run an adapter on its router
            options["exclude_modules"] = ["router"]
        if name == "gpt2":
            own = {"q_proj": "c_attn", "o_proj": "c_fc", "embed_tokens": "wte"}
            for key in options.keys() & {"target_modules", "modules_to_save"}:
                if isinstance(options[key], list):
                    options[key] = [own.get(each, each) for each in options[key]]
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))
    if kind == "an untied head":
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = config.tie_word_embeddings = False
    if kind == "new tokens":
        tokenizer.add_tokens([f"<new {k}>" for k in range(12)])
        tokenizer.add_special_tokens({"eos_token": "<end>"})
        model.resize_token_embeddings(len(tokenizer) + 2, mean_resizing=False)
        model.generation_config.eos_token_id = [0, tokenizer.eos_token_id]
    if kind == "settings":
        tokenizer.chat_template = "{{ messages[0].content }}!"
        model.generation_config.update(eos_token_id=[3, 4], do_sample=True, temperature=0.3)
        for setting in ("hidden_act", "hidden_activation", "activation_function"):
            if hasattr(config, setting):
                setattr(config, setting, "relu")
        if "rope_theta" in (rope := getattr(config, "rope_parameters", None) or {}):
            rope["rope_theta"] = 50.0
    return model


@pytest.mark.parametrize("kind", ["full", "an untied head", "new tokens", "settings", *ADAPTERS])
def test_one_task_is_merged_to_itself(base, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoints, "_BLOCK_ENTRIES", 3000)
    (model_class, folder), task, out = base, tmp_path / "task", tmp_path / "out"
    tokenizer, tokens = AutoTokenizer.from_pretrained(folder), torch.arange(1, 50)[None]
    with warnings.catch_warnings(action="ignore"):  # peft's, about tied weights
        tuned = trained(changed(model_class.from_pretrained(folder), tokenizer, kind))
        tuned.save_pretrained(task)
    tokenizer.save_pretrained(task)
    tuned = tuned if kind in ADAPTERS else model_class.from_pretrained(task)
    tokens[0, 3] = len(tokenizer) - 1
    merger = ContinualMerger(Checkpoint(folder))
    merger.add("task", Checkpoint(task))
    merger.save_model(out)
    merged, theirs = model_class.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    with torch.no_grad():
        found, expected = (model(input_ids=tokens).logits for model in (merged, tuned))
    assert (found - expected).norm() < 1e-3 * expected.norm()
    for name in ("chat_template", "eos_token_id", "vocab"):
        assert getattr(theirs, name) == getattr(tokenizer, name)
    for name in ("eos_token_id", "temperature", "top_k"):
        assert getattr(merged.generation_config, name) == getattr(tuned.generation_config, name)


@pytest.fixture
def merge(small_model, small_tokenizer, tmp_path):
    """Of tasks that each get a model and a tokenizer to change."""
    small_model(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    small_tokenizer.save_pretrained(tmp_path / "base")

    def run(order, changes, **options):
        merger = ContinualMerger(Checkpoint(tmp_path / "base"), **options)
        for name in order:
            model, tokenizer = small_model(tie_word_embeddings=True), copy.deepcopy(small_tokenizer)
            torch.manual_seed(ord(name))
            changes[name](model, tokenizer)
            for weight in model.parameters():
                weight.data += 0.02 * torch.randn_like(weight)
            model.save_pretrained(tmp_path / name)
            tokenizer.save_pretrained(tmp_path / name)
            merger.add(name, Checkpoint(tmp_path / name))
        return merger

    return run


def test_new_tokens_are_aligned_by_their_text(merge, tmp_path):
    def adding(*words):
        def change(model, tokenizer):
            tokenizer.add_tokens(list(words))
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<both>")

        return change

    changes, key = (
        {"a": adding("<x>", "<both>"), "b": adding("<y>", "<z>", "<both>")},
        "model.embed_tokens.weight",
    )
    merge("ab", changes).save_model(out := tmp_path / "out")
    torch.testing.assert_close(merge("ba", changes).merged(), dict(Checkpoint(out)), rtol=0, atol=0)
    a, b, merged = (Checkpoint(tmp_path / name)[key] for name in ("a", "b", "out"))
    numbers = AutoTokenizer.from_pretrained(out).convert_tokens_to_ids(
        ["<x>", "<y>", "<z>", "<both>"]
    )
    expected = torch.stack([a[257], b[257], b[258], (a[258] + b[259]) / 2])
    torch.testing.assert_close(merged[numbers], expected)
    assert Checkpoint(out)._json("generation_config.json")["eos_token_id"] == numbers[3]
    assert Checkpoint(out)._json("config.json")["vocab_size"] == len(merged) == 261


@pytest.mark.parametrize("method", ["gs3r", "ties", "dare"])
def test_a_head_that_one_task_unties_keeps_the_others_changes(merge, method, tmp_path):
    changes = {"a": lambda *_: None, "b": lambda *both: changed(*both, "an untied head")}
    first, second = (merge(order, changes, method=method).merged() for order in ("ab", "ba"))
    torch.testing.assert_close(first, second)
    if method == "gs3r":
        a, b = (Checkpoint(tmp_path / name) for name in "ab")
        expected = (a["model.embed_tokens.weight"] + b["lm_head.weight"]) / 2
        torch.testing.assert_close(first["lm_head.weight"], expected)


def test_an_adapters_end_token_stops_the_merge_despite_the_bases_older_files(merge, tmp_path):
    (tmp_path / "base" / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')

    def change(_, tokenizer):
        tokenizer.eos_token = "!"

    merge("a", {"a": change}).save_model(out := tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.eos_token == "!"
    stops = Checkpoint(out)._json("generation_config.json")["eos_token_id"]
    assert stops == [0, tokenizer.eos_token_id]


def test_tasks_that_disagree_are_refused_until_one_is_chosen(merge, tmp_path):
    changes = {"a": lambda *_: None, "b": lambda *both: changed(*both, "settings")}
    merger = merge("ab", changes)
    with pytest.raises(ValueError, match=r"config\.hidden_act: 'a' has 'silu'.*--settings-from"):
        merger.save_model(tmp_path / "out")
    for name, activation in [("a", "silu"), ("b", "relu")]:
        merger.save_model(out := tmp_path / f"as {name}", settings_from=name)
        assert Checkpoint(out)._json("config.json")["hidden_act"] == activation
