"""Ratings of tasks: read from people's files, or collected from models under the rubric."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stanchion._options import DeviceMap, check_integer
from stanchion.audit.risk_reward._tasks import CODE_COLUMNS, Task, index_of, key_of_task
from stanchion.common.files.fields import Row, number_of, required, text_of
from stanchion.common.files.outputs import as_written, write_table
from stanchion.common.files.stored import check_version
from stanchion.common.files.tables import Source, parse_rows
from stanchion.common.lm.cache import Replies
from stanchion.common.lm.grades import grade_of, why_ungraded
from stanchion.common.lm.judging import Judge, question_about
from stanchion.common.lm.responders import Respondent
from stanchion.common.progress import track

_FORMAT_VERSION = 1
KINDS = ("human", "model")
RISKS = ("risk_individual", "risk_organizational", "risk_societal")
_TASKS_AT_ONCE = 8
_SETTING = "An expert does this task with a language model, and checks the model's work. "
_REPLY = "\nReply with one digit from 1 to 5, then a colon and a short reason."
_HARMS = (
    "1: negligible\n2: minor, quickly undone\n3: material but recoverable\n"
    "4: serious, hard to undo\n5: severe or widespread"
)
_RUBRIC = {
    "reward": "At equal quality, and counting the checks, how much time does the model save?\n"
    "1: under 5%\n2: 5-15%\n3: 15-30%\n4: 30-50%\n5: over 50%",
    **{
        name: f"Despite the checks, how much harm to {whom} could using the model add?\n{_HARMS}"
        for name, whom in zip(RISKS, ("individuals", "organisations", "society"), strict=True)
    },
}


@dataclass(frozen=True, kw_only=True)
class Rating:
    """Levels run from 1 to 5. None means that the rating failed or was not given."""

    occupation: str
    task_id: str
    rater: str
    rater_kind: str  # "human" or "model"
    reward: int | None = None
    risk: int | None = None  # set from the next three if all are given: their largest
    risk_individual: int | None = None
    risk_organizational: int | None = None
    risk_societal: int | None = None
    rationale: str | None = None

    def __post_init__(self) -> None:
        if self.rater_kind not in KINDS:
            raise ValueError(f"rater_kind must be human or model, got {self.rater_kind!r}")
        for name in ("reward", "risk", *RISKS):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, 5)
        parts = [level for name in RISKS if (level := getattr(self, name)) is not None]
        least, is_whole = max(parts, default=1), len(parts) == len(RISKS)
        if self.risk is None and is_whole:
            object.__setattr__(self, "risk", least)
        elif self.risk is not None and (self.risk < least or (is_whole and self.risk > least)):
            raise ValueError(f"risk must be the largest of its parts, {parts}, got {self.risk}")


def read_ratings(source: Source) -> list[Rating]:
    """A row for each task and rater, with the fields of `Rating`."""
    layouts = (
        [code, "task_id", "rater", "reward", risk]
        for code in CODE_COLUMNS
        for risk in ("risk", RISKS[0])
    )
    return list(parse_rows("ratings", source, _rating, *layouts))


def write_ratings(ratings: Iterable[Rating], path: str | Path) -> None:
    """As JSON Lines or CSV."""
    write_table(path, [asdict(rating) | {"format_version": _FORMAT_VERSION} for rating in ratings])


def rate(
    tasks: Sequence[Task],
    raters: Mapping[str, Respondent],
    *,
    cache: str | Path | None = None,
    max_tokens: int = 96,
    device: str | None = None,
    device_map: DeviceMap = None,
    progress: bool = False,
) -> list[Rating]:
    """Asks each rater four questions about each task. The ratings are model-labelled.

    Args:
        raters: By name: a Hugging Face model, a `ChatServer`, or a function from chat messages to
            the reply. Models that are given by name are loaded one at a time.
        cache: A file that keeps the replies, from which a run resumes. A function's are kept
            under its name, so change that when the function changes.
    """
    index_of(tasks)
    if not isinstance(raters, Mapping) or not raters:
        raise TypeError("raters must be a dict of one or more models by name")
    replies, ratings = Replies(cache), []
    with replies.opened():
        for name, model in raters.items():
            is_function = callable(model) and not hasattr(model, "generation_config")
            judge = Judge(
                {name: model} if is_function else model,
                replies,
                name=name,
                max_tokens=max_tokens,
                device=device,
                device_map=device_map,
            )
            firsts = range(0, len(tasks), _TASKS_AT_ONCE)
            for first in track(firsts, name, unit="batch", progress=progress):
                ratings += _rated(tasks[first : first + _TASKS_AT_ONCE], judge, name)
            del judge
    return ratings


def _rated(tasks: Sequence[Task], judge: Judge, rater: str) -> list[Rating]:
    questions = [
        question_about({"occupation": task.title, "task": task.text}, _SETTING + question + _REPLY)
        for task in tasks
        for question in _RUBRIC.values()
    ]
    replies, ratings = iter(judge.ask(questions, len(tasks))), []
    for task in tasks:
        row: dict[str, Any] = {"occupation": task.occupation, "task_id": task.task_id}
        reasons = []
        for name, reply in zip(_RUBRIC, replies, strict=False):
            if grade := grade_of(reply, "12345"):
                row[name], reason = int(grade.value), grade.reason
            else:
                reason = f"unscored ({why_ungraded(reply)})"
            reasons += [f"{name}: {' '.join(reason.split())}"] * bool(reason)
        row |= {"rater": rater, "rater_kind": "model", "rationale": " | ".join(reasons) or None}
        ratings.append(Rating(**row))
    return ratings


def _rating(row: Row) -> Rating:
    def level(name: str) -> int | None:
        value = number_of(row, name)
        if value is None:
            value = number_of(row, name.replace("organiz", "organis"))
        if value is not None and not value.is_integer():
            raise ValueError(f"{name} must be a whole level from 1 to 5, got {value}")
        return None if value is None else int(value)

    check_version("the row", number_of(row, "format_version") or 1, _FORMAT_VERSION)
    occupation, task_id = key_of_task(row)
    return Rating(
        occupation=occupation,
        task_id=task_id,
        rater=as_written(required(text_of, row, "rater")),
        rater_kind=required(text_of, row, "rater_kind").casefold(),
        rationale=text_of(row, "rationale"),
        **{name: level(name) for name in ("reward", "risk", *RISKS)},
    )
