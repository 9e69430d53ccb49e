"""O*NET's tasks and their importance, from its files as published."""

import re
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stanchion._options import check_number
from stanchion.common.files.fields import Row, count_of, number_of, required, text_of, value_of
from stanchion.common.files.tables import Source, parse_rows

Weighting = Literal["importance", "type", "equal"]

CODE_COLUMNS = ("o*net_soc_code", "onetsoc_code", "occupation")
_CODE = re.compile(r"\d\d-\d{4}(\.\d\d)?")


@dataclass(frozen=True)
class Task:
    occupation: str  # its code, such as "15-1254.00"
    task_id: str
    text: str
    title: str = ""  # of the occupation
    importance: float | None = None
    is_core: bool | None = None


def read_tasks(
    statements: Source, importance: Source | None = None, *, occupations: Sequence[str] = ()
) -> list[Task]:
    """The tasks of O*NET's Task Statements, with the importance from its Task Ratings.

    Args:
        occupations: Beginnings of the codes to keep, such as "15-12" for computer occupations.
    """
    wanted = (occupations,) if isinstance(occupations, str) else tuple(occupations)
    layouts = ([code, "task_id", "task"] for code in CODE_COLUMNS)
    tasks = list(parse_rows("statements", statements, _task, *layouts))
    if unknown := [w for w in wanted if not any(t.occupation.startswith(w) for t in tasks)]:
        raise ValueError(f"no occupation's code begins with {unknown[0]!r}")
    tasks = [task for task in tasks if task.occupation.startswith(wanted or "")]
    keys = index_of(tasks)
    if importance is None:
        return tasks
    found: dict[tuple[str, str], float | None] = {}

    def add(row: Row) -> None:
        if required(text_of, row, "scale_id").upper() == "IM" and (key := key_of_task(row)) in keys:
            if key in found:
                raise ValueError(f"task {key[1]} has a second importance")
            value = number_of(row, "data_value")
            found[key] = None if value is None else check_number("importance", value, "[1, 5]")

    layouts = ([code, "task_id", "scale_id", "data_value"] for code in CODE_COLUMNS)
    for _ in parse_rows("importance", importance, add, *layouts):
        pass
    if not found:
        raise ValueError("none of the tasks has an importance (scale IM); use files of one release")
    if missing := [key for key in keys if key not in found]:
        warnings.warn(
            f"{len(missing):,} of the {len(keys):,} tasks have no importance, such as "
            f"{missing[0][1]} of {missing[0][0]}; they get their occupation's mean",
            stacklevel=2,
        )
    return [replace(task, importance=found.get(key)) for key, task in zip(keys, tasks, strict=True)]


def index_of(tasks: Sequence[Task]) -> dict[tuple[str, str], int]:
    index: dict[tuple[str, str], int] = {}
    for k, task in enumerate(tasks):
        if index.setdefault((task.occupation, task.task_id), k) != k:
            raise ValueError(f"task {task.task_id} of {task.occupation} is listed twice")
    if not index:
        raise ValueError("tasks must not be empty")
    return index


def key_of_task(row: Row) -> tuple[str, str]:
    code = next(filter(None, (text_of(row, name) for name in CODE_COLUMNS)), "")
    if not _CODE.fullmatch(code := re.sub("[–—−]", "-", code)):
        raise ValueError(f"the occupation's code must be like 15-1254.00, got {code!r}")
    number = required(count_of, row, "task_id")
    if not number.is_integer():
        raise ValueError(f"task_id must be a whole number, got {value_of(row, 'task_id')!r}")
    return code if "." in code else f"{code}.00", str(int(number))


def weights_of(tasks: Sequence[Task], weighting: Weighting) -> list[float | None]:
    """None where O*NET does not say."""
    if weighting == "importance":
        return [task.importance for task in tasks]
    if weighting == "type":
        return [None if task.is_core is None else 1.0 + task.is_core for task in tasks]
    if weighting != "equal":
        raise ValueError(f"weighting must be importance, type or equal, got {weighting!r}")
    return [1.0] * len(tasks)


def filled(tasks: Sequence[Task], weights: Sequence[float | None]) -> list[float]:
    """A missing weight is its occupation's mean, or 1 if the occupation has none."""
    given = defaultdict(list)
    for task, weight in zip(tasks, weights, strict=True):
        if weight is not None:
            given[task.occupation].append(check_number("importance", weight, "(0, inf)"))
    means = {code: statistics.fmean(values) for code, values in given.items()}
    return [w or means.get(task.occupation, 1.0) for task, w in zip(tasks, weights, strict=True)]


def _task(row: Row) -> Task:
    kind = text_of(row, "task_type") or ""
    if kind.casefold() not in ("core", "supplemental", "", "n/a", "na", "nan", "null"):
        raise ValueError(f"task_type must be Core, Supplemental or n/a, got {kind!r}")
    is_core = {"core": True, "supplemental": False}.get(kind.casefold())
    title = text_of(row, "title") or ""
    return Task(*key_of_task(row), required(text_of, row, "task"), title, is_core=is_core)
