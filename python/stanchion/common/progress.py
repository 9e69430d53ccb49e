"""Progress of long work, on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def track(
    items: Iterable[Item],
    description: str,
    *,
    total: int | None = None,
    done: int = 0,
    unit: str = "row",
    progress: bool,
) -> Iterable[Item]:
    """`done` of the `total` items were finished before `items` began. By default, their length."""
    return tqdm(
        items,
        description,
        total=total,
        initial=done,
        unit=unit,
        disable=not progress,
        smoothing=0,  # rows arrive in batches
        mininterval=0.1 if sys.stderr.isatty() else 30,
    )
