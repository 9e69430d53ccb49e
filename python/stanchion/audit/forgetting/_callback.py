"""The tracker inside a `transformers.Trainer`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from stanchion._options import check_integer
from stanchion.audit.forgetting._tracker import Tracker


class TrackerCallback(TrainerCallback):
    """Scores all tasks when a call of `Trainer.train` ends, which counts as one task.

    Each interface's mean over the tasks so far goes into the trainer's `state.log_history`, under
    a name such as "forgetting/head".

    Args:
        steps: For one run over all tasks in turn, the step at which each of them ends.
    """

    def __init__(self, tracker: Tracker, *, steps: Sequence[int] | None = None) -> None:
        if not isinstance(tracker, Tracker):
            raise TypeError(f"tracker must be a Tracker, got {type(tracker).__name__}")
        self._tracker, count = tracker, tracker._scorer.count
        self._steps = None if steps is None else [check_integer("steps", k, 1) for k in steps]
        if steps is not None and (len(steps) != count or any(a >= b for a, b in pairwise(steps))):
            raise ValueError(
                f"steps must be {count} rising numbers, one for each task, got {steps}"
            )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        tracker = self._tracker
        head = next(tracker._learner._current_head().parameters())
        if not any(weight is head for weight in parts["model"].parameters()):
            raise ValueError("the tracker's head must be a part of the model that is trained")
        if self._steps is None:
            if tracker.tasks_done == tracker._scorer.count:
                raise ValueError(f"all {tracker.tasks_done} of the tracker's tasks were trained")
        elif self._steps[-1] > state.max_steps:
            raise ValueError(
                f"steps must end within the run's {state.max_steps}, got {self._steps}"
            )
        elif sum(step <= state.global_step for step in self._steps) > tracker.tasks_done:
            raise ValueError(
                "the run resumes after a task that has no scores; give the tracker a path"
            )
        if not (tracker._scores or state.global_step):
            tracker.before_training()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if state.global_step in (self._steps or [])[self._tracker.tasks_done :]:
            self._score(state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._steps is None:
            self._score(state)

    def _score(self, state: TrainerState) -> None:
        self._tracker.after_task()
        means = {f"forgetting/{name}": each.final for name, each in self._tracker.report().items()}
        state.log_history.append(means | {"step": state.global_step})
