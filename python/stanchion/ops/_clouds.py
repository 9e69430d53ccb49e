"""How all backends name point clouds in their errors."""

from collections.abc import Callable

Namer = Callable[[int], str]  # what errors call a group


def too_far_apart(name: str, dtype: object) -> ValueError:
    return ValueError(f"{name} lie further apart than {str(dtype).removeprefix('torch.')} can hold")
