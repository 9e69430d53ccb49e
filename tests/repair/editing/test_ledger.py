import copy
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from stanchion.repair.editing import Editor, Fact

FIXTURE = Path(__file__).parents[2] / "fixtures" / "edit_ledger_v1"


@pytest.mark.parametrize("resumed_on", ["base", "edited", "edited at an earlier save"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_an_unbroken_one(
    resumed_on, dtype, make_editor, small_model, small_tokenizer, change_of, facts, tmp_path
):
    unbroken, models = make_editor(small_model().to(dtype)), {"base": small_model().to(dtype)}
    for name, some in [("edited at an earlier save", facts[:2]), ("edited", facts[2:4])]:
        unbroken.add(some)
        unbroken.save(tmp_path)
        models[name] = copy.deepcopy(unbroken.model)
    resumed = Editor.load(tmp_path, models[resumed_on], tokenizer=small_tokenizer)
    assert not resumed.is_batch_equivalent
    steps = [
        lambda e: None,
        lambda e: e.add(facts[4:]),
        lambda e: e.remove(facts[1]),
        Editor.replay,
    ]
    for step in steps:
        step(resumed)
        step(unbroken)
        assert resumed.facts == unbroken.facts
        torch.testing.assert_close(change_of(resumed), change_of(unbroken), rtol=0, atol=1e-6)


def test_an_empty_ledger_is_saved(make_editor, small_model, small_tokenizer, tmp_path):
    make_editor().save(tmp_path)
    assert Editor.load(tmp_path, small_model(), tokenizer=small_tokenizer).facts == []


@pytest.mark.parametrize("weight", ["lm_head.weight", "model.layers.1.mlp.down_proj.weight", None])
def test_another_base_model_is_refused_and_left_alone(
    weight, make_editor, small_model, small_tokenizer, facts, tmp_path
):
    editor = make_editor()
    editor.add(facts)
    editor.save(tmp_path)
    other = small_model("llama" if weight else "gpt2")
    if weight:
        other.get_parameter(weight).data[2, 2] += 1e-6
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match="was made for another base model"):
        Editor.load(tmp_path, other, tokenizer=small_tokenizer)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)


def test_another_ledger_is_never_overwritten_or_mixed_in(make_editor, small_model, facts, tmp_path):
    make_editor().save(tmp_path / "a")
    editor = make_editor()
    with pytest.raises(ValueError, match="holds another editor's ledger"):
        editor.save(tmp_path / "a")
    editor.save(tmp_path / "b")
    shutil.copy(tmp_path / "a" / "base.safetensors", tmp_path / "b")
    with pytest.raises(ValueError, match="belong to different ledgers"):
        Editor.load(tmp_path / "b", small_model())


def test_newer_facts_and_another_tokenizer_are_noticed(
    make_editor, small_model, small_tokenizer, facts, tmp_path
):
    stale = make_editor()
    stale.save(tmp_path)
    newer = Editor.load(tmp_path, small_model(), tokenizer=small_tokenizer)
    newer.add(facts)
    newer.save(tmp_path)
    with pytest.raises(ValueError, match="has changes that this editor lacks"):
        stale.save(tmp_path)
    other = copy.deepcopy(small_tokenizer)
    other.add_bos_token = True
    with pytest.raises(ValueError, match="another base model, tokenizer"):
        Editor.load(tmp_path, small_model(), tokenizer=other)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_in_mid_save_leaves_the_previous_save(
    make_editor, small_model, small_tokenizer, facts, tmp_path
):
    editor = make_editor()
    editor.add(facts[:2])
    editor.save(tmp_path)
    editor.add(facts[2:])

    def save_and_die():
        def tear(descriptor):
            os.ftruncate(descriptor, 100)
            os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = tear
        editor.save(tmp_path)

    child = multiprocessing.get_context("fork").Process(target=save_and_die)
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert Editor.load(tmp_path, small_model(), tokenizer=small_tokenizer).facts == facts[:2]
    editor.save(tmp_path)
    assert Editor.load(tmp_path, small_model(), tokenizer=small_tokenizer).facts == facts
    assert len(list(tmp_path.iterdir())) == 2


def test_format_version_1_opens_whole(small_model, small_tokenizer):
    editor = Editor.load(FIXTURE, small_model(), tokenizer=small_tokenizer)
    first = Fact(
        "Oak grows in",
        "Oak",
        "sand",
        target_true="soil",
        paraphrases=("Oak thrives in",),
        neighbors=(("Elm grows in", "soil"),),
    )
    assert editor.facts == [first, Fact("People like Zürich", "Zürich", "x")]
    assert (editor.layers, editor.regularization) == ((0, 2), 20)

    def assert_weights(name):
        for key, array in safetensors.numpy.load_file(FIXTURE / "expected.safetensors").items():
            when, _, weight = key.partition(":")
            if when == name:
                ours = editor.model.get_parameter(weight).detach()
                np.testing.assert_allclose(ours, array, atol=1e-5)

    assert_weights("saved")
    editor.replay()
    assert_weights("replayed")
