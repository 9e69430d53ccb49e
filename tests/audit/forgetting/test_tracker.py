import copy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from stanchion.audit.forgetting import Classifier, LanguageModel, Task, Tracker, Tuning, tune_head
from stanchion.common.lm.local import LocalModel

FIXTURE = Path(__file__).parents[2] / "fixtures" / "forgetting_tracker_v1.safetensors"
HEADS = ["head", "head_within_task", "jlt", "jlt_within_task"]
TASKS = [
    Task(torch.eye(6)[labels], labels, 1.1 * torch.eye(6)[labels], labels)
    for labels in torch.arange(6).repeat_interleave(8).view(3, 16)
]


def track(**options):
    """The features never change, but the head prefers the latest task's classes."""
    backbone, head = nn.Dropout(0.9), nn.Linear(6, 6)
    options = {"interfaces": [*HEADS, "probe"], "tuning": Tuning(rate=0.1, epochs=60)} | options
    tracker = Tracker(Classifier(backbone, head), TASKS, **options)
    head.weight.data = torch.eye(6)
    for k in range(tracker.tasks_done, 3):
        head.bias.data = 2.0 * (torch.arange(6) // 2 == k)
        before = copy.deepcopy(head.state_dict()), torch.get_rng_state()
        tracker.after_task()
        torch.testing.assert_close(
            (head.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0
        )
        assert backbone.training
        yield tracker


def test_each_head_interface_sees_what_it_should():
    *_, tracker = track()
    report, nan = tracker.report(), np.nan
    np.testing.assert_array_equal(report["head"].scores, 100 * np.eye(3))
    np.testing.assert_array_equal(
        report["jlt"].scores, [[100, nan, nan], [100, 100, nan], [100] * 3]
    )
    np.testing.assert_array_equal(
        report["jlt_within_task"].scores[1:], [[nan, 100, nan], [100] * 3]
    )
    assert [report[name].bwt for name in report] == [-100, 0, 0, 0, 0]
    with pytest.raises(ValueError, match="already called for all 3"):
        tracker.after_task()


def test_a_known_task_limits_the_head_to_its_classes():
    *_, tracker = track(incremental="task")
    assert (tracker.report()["head"].scores == 100).all()


def test_the_untrained_model_gives_gems_fwt():
    head = nn.Linear(6, 6, bias=False)
    tracker = Tracker(Classifier(lambda x: x.numpy(), head), TASKS, interfaces=["head"])
    head.weight.data = -torch.eye(6)
    tracker.before_training()
    head.weight.data = torch.eye(6)
    for _ in TASKS:
        tracker.after_task()
    assert (tracker.report()["head"].gem_fwt, tracker.report()["head"].operational_fwt) == (100, 0)


@pytest.mark.parametrize("is_first_format", [False, True])
def test_a_restarted_training_goes_on(tmp_path, is_first_format):
    path = tmp_path / "scores.safetensors"
    shutil.copy(FIXTURE, path) if is_first_format else next(track(path=path))
    (*_, whole), (_, resumed) = track(), track(path=path)
    assert str(resumed.report()) == str(whole.report())
    with pytest.raises(ValueError, match="other tasks or options"):
        next(track(path=path, seed=1))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_tuning_a_tied_head_leaves_the_backbone_and_survives_saving(
    small_model, small_tokenizer, kind, tmp_path
):
    model = small_model(kind, tie_word_embeddings=True)
    prompts = ["one", "two?", "3"]
    answers = ["a", "bc", "bd"]
    learner = LanguageModel(model, tokenizer=small_tokenizer)
    before = copy.deepcopy(model.base_model.state_dict())
    tracker = Tracker(
        learner,
        [Task(["4"], ["a"], [*prompts, "one"], [*answers, "ab"]), Task(["5"], ["c"], ["6"], ["c"])],
        interfaces=["head"],
    )
    tracker.after_task()
    tune_head(learner, prompts, answers, tuning=Tuning(epochs=400, rate=0.1))
    tracker.after_task()
    assert tracker.report()["head"].scores[:, 0].tolist() == [0, 75]
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.base_model.state_dict(), before, rtol=0, atol=0)
    local = LocalModel(loaded, small_tokenizer)
    assert local.answers(local.prompter.prompts("prompts", prompts), 5) == answers


def test_overlapping_sets_are_refused():
    learner, first = Classifier(nn.Identity(), nn.Linear(6, 6)), TASKS[0]
    leaky = Task(first.test_inputs[8:], first.test_labels[8:], first.test_inputs, first.test_labels)
    with pytest.raises(ValueError, match=r"train_inputs\[0\] equals tasks\[1\].test_inputs\[8\]"):
        Tracker(learner, [TASKS[1], leaky])
    with pytest.raises(ValueError, match="tasks 0 and 2 share the label 0"):
        Tracker(learner, [*TASKS[:2], first])
    assert Tracker(learner, [*TASKS[:2], first], incremental="task").tasks_done == 0


def test_a_head_may_grow_and_inputs_may_be_arrays():
    backbone = nn.Linear(6, 6, bias=False)
    backbone.weight.data = torch.eye(6)
    tasks = [Task(*(np.array(part.tolist()) for part in vars(task).values())) for task in TASKS]
    learner = Classifier(backbone, nn.Linear(6, 1))
    tracker = Tracker(learner, tasks, interfaces=HEADS)
    with pytest.raises(ValueError, match=r"tasks\[0\].test must be whole numbers from 0 to 0"):
        tracker.after_task()
    for classes in (2, 4, 6):
        learner.head = nn.Linear(6, classes, bias=False)
        learner.head.weight.data = torch.eye(classes, 6)
        tracker.after_task()
    for name in HEADS[:2]:
        np.testing.assert_array_equal(tracker.report()[name].scores, 100 * np.tri(3))


def test_a_task_whose_scores_were_not_saved_does_not_count(tmp_path):
    (tmp_path / "file").touch()
    learner = Classifier(nn.Identity(), nn.Linear(6, 6))
    tracker = Tracker(learner, TASKS, interfaces=["head"], path=tmp_path / "file" / "scores")
    with pytest.raises(FileExistsError):
        tracker.after_task()
    assert tracker.tasks_done == 0


def test_too_few_rows_are_refused_at_the_start():
    learner, x = Classifier(nn.Identity(), nn.Linear(6, 6)), torch.eye(6)
    with pytest.raises(ValueError, match="two test rows"):
        Tracker(learner, [Task(x, range(6), 2 * x, range(6))])
    with pytest.raises(ValueError, match="a probe needs two classes"):
        Tracker(learner, [Task(x, [0] * 6, 2 * x, [0] * 6)])


class Made:
    """Makes its rows when it is asked, as a data set on disk does."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, some):
        return self.rows[some].clone()


@pytest.mark.parametrize("kind", [torch.clone, np.asarray, torch.Tensor.tolist, Made])
@pytest.mark.parametrize("split", ["train_inputs", "test_inputs"])
def test_a_restart_on_other_inputs_is_refused(kind, split, tmp_path):
    def start(scale):
        last = replace(TASKS[2], **{split: kind(scale * getattr(TASKS[2], split))})
        learner = Classifier(torch.as_tensor, nn.Linear(6, 6))
        return Tracker(learner, [*TASKS[:2], last], interfaces=["head"], path=tmp_path / "scores")

    start(2).after_task()
    assert start(2).tasks_done == 1
    with pytest.raises(ValueError, match="other tasks or options"):
        start(3)
