import pytest
import torch
from transformers import Trainer, TrainingArguments

from stanchion.audit import forgetting


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU())
        self.head = torch.nn.Linear(16, 4)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.body(x)), labels)}


def tracked(model, **options):
    torch.manual_seed(1)
    tasks = []
    for first in (0, 2):
        y = first + torch.arange(40) % 2
        train, test = torch.eye(4)[y] + torch.randn(2, 40, 4) / 10
        tasks.append(forgetting.Task(train, y, test, y))
    learner = forgetting.Classifier(model.body, model.head)
    return tasks, forgetting.Tracker(learner, tasks, interfaces=["head", "probe"], **options)


def trainer(model, tasks, callback, folder, **options):
    rows = [
        {"x": x, "labels": y}
        for t in tasks
        for x, y in [*zip(t.train_inputs, t.train_labels, strict=True)] * 8
    ]
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        num_train_epochs=1,
        learning_rate=0.1,
        use_cpu=True,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        disable_tqdm=True,
        **options,
    )
    return Trainer(model, arguments, train_dataset=rows, callbacks=[callback])


def test_each_training_is_a_task(tmp_path):
    tasks, tracker = tracked(model := Network())
    callback = forgetting.TrackerCallback(tracker)
    for task in tasks:
        (run := trainer(model, [task], callback, tmp_path)).train()
    report = tracker.report()
    now = [
        (model.head(model.body(t.test_inputs)).argmax(1) == t.test_labels).float().mean()
        for t in tasks
    ]
    assert report["head"].scores[-1] == pytest.approx([100 * float(each) for each in now])
    assert report["head"].bwt < -20 < report["probe"].bwt
    assert run.state.log_history[-1]["forgetting/head"] == report["head"].final
    with pytest.raises(ValueError, match="all 2"):
        run.train()


def test_one_run_with_steps_resumes(tmp_path):
    def run(**options):
        tasks, tracker = tracked(model := Network(), path=tmp_path / "scores")
        callback = forgetting.TrackerCallback(tracker, steps=[40, 80])
        trainer(model, tasks, callback, tmp_path, save_steps=30).train(**options)
        return tracker.report()["head"].scores

    assert (scores := run()).diagonal().tolist() == [100, 100]
    assert (run(resume_from_checkpoint=str(tmp_path / "checkpoint-30")) == scores).all()


def test_another_model_is_refused(tmp_path):
    tasks, tracker = tracked(Network())
    with pytest.raises(ValueError, match="model that is trained"):
        trainer(Network(), tasks, forgetting.TrackerCallback(tracker), tmp_path).train()
