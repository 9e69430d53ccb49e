"""The join with the Anthropic Economic Index, which names tasks by their text alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stanchion._options import check_number
from stanchion.audit.risk_reward._tasks import Task
from stanchion.common.files.fields import Row, number_of, required, text_of
from stanchion.common.files.tables import Source, parse_rows


@dataclass(frozen=True)
class Usage:
    """Shares of all usage in the index, from 0 to 1."""

    by_task: dict[tuple[str, str], float]  # by code and id; a task that is absent is not unused
    matched: float
    unmatched: float


def join_usage(
    tasks: Sequence[Task],
    index: Source,
    *,
    wording: Sequence[Task] = (),
    among: Sequence[Task] = (),
) -> Usage:
    """Each task's share of usage. Tasks with one text share that text's usage equally.

    Args:
        index: With `task_name` and `pct`.
        wording: The tasks of the O*NET release that the index was made with. A task whose own text
            is not in the index is looked up by its text there, through its id.
        among: All tasks of the release, if `tasks` are a selection. Those that are left out then
            keep their part of a shared text's usage.
    """
    shares: dict[str, float] = defaultdict(float)
    for text, percent in parse_rows("index", index, _entry, ["task_name", "pct"]):
        shares[text] += percent / 100
    if not 0 < (total := sum(shares.values())) < 1.01:
        raise ValueError(f"the index's pct must add up to at most 100, got {100 * total:.4g}")
    earlier = {task.task_id: _plain(task.text) for task in wording}

    def text_in_index(task: Task) -> str:
        return text if (text := _plain(task.text)) in shares else earlier.get(task.task_id, text)

    texts = [*map(text_in_index, tasks)]
    every = {(task.occupation, task.task_id): task for task in (*among, *tasks)}
    carriers = Counter(map(text_in_index, every.values()))
    by_task = {
        (task.occupation, task.task_id): shares[text] / carriers[text]
        for task, text in zip(tasks, texts, strict=True)
        if text in shares
    }
    matched = float(np.sum([*by_task.values()]))
    return Usage(by_task, matched, max(0.0, total - matched))


def _entry(row: Row) -> tuple[str, float]:
    percent = check_number("pct", required(number_of, row, "pct"), "[0, 100]")
    return _plain(text_of(row, "task_name") or ""), percent


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("’", "'").split())
