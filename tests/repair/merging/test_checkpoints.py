import copy
import json
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from stanchion.repair.merging import Checkpoint, ContinualMerger, _checkpoints, _shards


def nudged(model, seed):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    return model


@pytest.fixture
def saved(tmp_path, small_tokenizer):
    def save(model, name, tokenizer=small_tokenizer, **options):
        model.save_pretrained(tmp_path / name, **options)
        tokenizer.save_pretrained(tmp_path / name)
        return tmp_path / name

    return save


def test_the_command_merges_over_several_runs(stanchion, small_model, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(_shards, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(_checkpoints, "_BLOCK_ENTRIES", 1000)
    model = small_model(tie_word_embeddings=True)
    tasks, state = [nudged(model, seed) for seed in range(2)], tmp_path / "state"
    first, second = saved(tasks[0], "one", max_shard_size="20KB"), saved(tasks[1].model, "headless")
    assert "--base must be given" in stanchion("merge", first, "--state", state)[2]
    assert stanchion("merge", first, "--state", state, "--base", saved(model, "base"))[0] == 0
    code, out, _ = stanchion(
        "merge", f"two={second}", "--state", state, "--output", tmp_path / "out", "--json"
    )
    assert (code, json.loads(out)["tasks"]) == (0, ["one", "two"])

    merger = ContinualMerger(model.state_dict())
    for name, task in zip(["two", "one"], tasks[::-1], strict=True):
        merger.add(name, task.state_dict())
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), merger.merged(), rtol=0, atol=0)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 257
    assert (
        "holds other files" in stanchion("merge", "--state", state, "--output", tmp_path / "out")[2]
    )
    assert "repeats the task 'one'" in stanchion("merge", f"again={first}", "--state", state)[2]
    assert "two" in stanchion("merge", "--state", state)[1]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("copied", [lambda weight: weight, torch.clone])
def test_a_base_in_memory_gives_what_one_on_disk_gives(small_model, saved, kind, copied):
    model = small_model(kind, tie_word_embeddings=True)
    bases = {k: copied(w) for k, w in model.state_dict().items()}, Checkpoint(saved(model, "base"))
    mergers = [ContinualMerger(base) for base in bases]
    for seed in range(2):
        task = Checkpoint(saved(nudged(model, seed), f"task{seed}"))
        for merger in mergers:
            merger.add(str(seed), task)
    in_memory, on_disk = (merger.merged(refine_steps=5, refine_rate=0.01) for merger in mergers)
    model.load_state_dict(in_memory)
    torch.testing.assert_close({key: model.state_dict()[key] for key in on_disk}, on_disk)


def test_the_command_checks_first_and_says_what_it_added(stanchion, small_model, saved, tmp_path):
    model = small_model()
    first, second = (saved(nudged(model, k), f"run{k}/checkpoint-5") for k in range(2))
    (module := saved(model, "base") / "2_Dense").mkdir()
    save_file({"w": torch.ones(1)}, module / "model.safetensors")
    command = "merge", "--state", tmp_path / "state", "--base", module.parent
    assert "--refine-steps must" in stanchion(*command, first, "--refine-steps=-1")[2]
    assert "two tasks would be named 'a'" in stanchion(*command, f"a={first}", f"a={second}")[2]
    assert "before it: run0/checkpoint-5" in stanchion(*command, first, f"b={first}")[2]
    assert stanchion(*command, second, "--output", tmp_path / "out")[0] == 0
    assert (tmp_path / "out/2_Dense/model.safetensors").is_file()


def test_a_stopped_command_goes_on(stanchion, small_model, saved, tmp_path, monkeypatch):
    model = small_model()
    tasks = [saved(nudged(model, k), name) for k, name in enumerate("ab")]
    command = ["merge", *tasks, "--base", saved(model, "base"), "--weight", "a=0.5"]
    add = ContinualMerger.add

    def stop_at_the_second(merger, name, *others, **options):
        if name == "b":
            raise KeyboardInterrupt
        add(merger, name, *others, **options)

    with monkeypatch.context() as patch:
        patch.setattr(ContinualMerger, "add", stop_at_the_second)
        assert stanchion(*command, "--state", tmp_path / "stopped")[0] != 0
    for name in ("stopped", "unbroken"):
        options = "--state", tmp_path / name, "--output", tmp_path / f"{name}-out"
        assert stanchion(*command, *options)[0] == 0
    found, expected = (dict(Checkpoint(tmp_path / f"{n}-out")) for n in ("stopped", "unbroken"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    state = "--state", tmp_path / "stopped"
    assert "or with another weight" in stanchion(*command[:-1], "a=2", *state)[2]
    assert "a task that this command adds" in stanchion("merge", "--weight", "a=2", *state)[2]
    saved(nudged(model, 2), "a")
    assert "holds 'a' from other files" in stanchion(*command, *state)[2]


def test_validation_finds_the_scale_and_reports_plain_losses(
    stanchion, small_model, small_tokenizer, saved, write_rows, tmp_path
):
    model, texts = small_model(), {"a": "One two three", "b": "9 8 7 6"}

    def loss(of, name):
        tokens = small_tokenizer(texts[name], return_tensors="pt").input_ids
        return of(tokens, labels=tokens).loss

    tuned = {name: copy.deepcopy(model) for name in texts}
    for name, own in tuned.items():
        optimizer = torch.optim.Adam(own.parameters(), 0.01)
        for _ in range(10):
            optimizer.zero_grad()
            loss(own, name).backward()
            optimizer.step()
    rows = write_rows([{"Task": name.upper(), "text": text} for name, text in texts.items()])
    tasks, out = [saved(own, name) for name, own in tuned.items()], tmp_path / "out"
    command = ["merge", *tasks, "--base", saved(model, "base"), "--state", tmp_path / "state"]
    command += ["--method", "sum", "--weight", "a=4", "--weight", "b=4", "--validate"]
    assert (
        "have none for 'b'"
        in stanchion(*command, write_rows([{"task": "a", "text": "x"}], "few.jsonl"))[2]
    )
    found = json.loads(stanchion(*command, rows, "--output", out, "--json")[1])
    assert 0.1 <= found["scale"] <= 0.3
    for name, own in tuned.items():
        models = {"own": own, "base": model, "merged": AutoModelForCausalLM.from_pretrained(out)}
        expected = {kind: loss(each, name).item() for kind, each in models.items()}
        assert found["losses"][name] == pytest.approx(expected, abs=1e-3)


def test_a_head_that_the_base_lacks_is_dropped_only_on_request(small_model, saved):
    model = small_model()
    merger = ContinualMerger(Checkpoint(saved(model, "base")))
    task = nudged(model, 0).state_dict() | {"score.weight": torch.ones(2, 16)}
    with pytest.raises(ValueError, match=r"the base lacks its score\.weight"):
        merger.add("a", task)
    merger.add("a", task, drop_heads=True)


def test_what_does_not_belong_is_refused(small_model, small_tokenizer, saved, tmp_path):
    model, tokenizer = small_model(), copy.deepcopy(small_tokenizer)
    merger = ContinualMerger(Checkpoint(saved(model, "base")))
    tokenizer.add_tokens("<tool>")
    with pytest.raises(ValueError, match="its token '<tool>' has no row"):
        merger.add("a", Checkpoint(saved(nudged(model, 0), "tokens", tokenizer)))
    other = AutoModelForCausalLM.from_pretrained(saved(small_model(seed=1), "other"))
    adapter = Checkpoint(saved(nudged(peft.get_peft_model(other, peft.LoraConfig()), 0), "adapter"))
    with pytest.raises(ValueError, match=r"another base: it was trained on .*other"):
        merger.add("a", adapter)
    merger.add("a", adapter, check_base=False)
    for options in [{"init_lora_weights": "pissa"}, {"of_next_year": True}]:
        path = tmp_path / "adapter/adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | options))
        with pytest.raises(ValueError, match=r"or DoRA adapter, got (of_next_year|pissa)"):
            Checkpoint(path.parent)
    for dtype in (torch.int8, torch.float8_e4m3fn):
        with pytest.raises(ValueError, match="the base must not be quantised"):
            ContinualMerger({"proj.weight": torch.ones(2, 2).to(dtype)})
    (tmp_path / "base/model.safetensors").rename(tmp_path / "base/pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled weights are never read"):
        Checkpoint(tmp_path / "base")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_memory_stays_far_below_one_model(tmp_path):
    for k in range(2):  # of 512 MiB each
        tensors = {f"layers.{n}.w": torch.ones(8, 2**16) for n in range(240)}
        tensors["embed"] = torch.ones(2**13, 2**10)
        for tensor in tensors.values():
            tensor[k, k::3] += k / 4
        save_file(tensors, tmp_path / f"{k}.safetensors")
    source = """
import re, pathlib
from stanchion.repair.merging import Checkpoint, ContinualMerger
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
before = peak()
merger = ContinualMerger(Checkpoint("0.safetensors"), folder="state")
merger.add("a", Checkpoint("1.safetensors"))
merger.save_model("out")
print(peak() - before)
"""
    result = subprocess.run(
        [sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True
    )
    assert int(result.stdout) < 224 * 1024, result.stderr
