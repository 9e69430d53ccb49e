"""Options that packages share, and checks whose errors name the argument, rule and value."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, Literal, get_args

DeviceMap = str | Mapping[str, Any] | None  # as in transformers, such as "auto"
RobustRule = Literal["nnm_trimmed_mean", "trimmed_mean", "median", "krum", "geometric_median"]


def check_choice(name: str, value: object, choices: Any) -> None:
    """`choices` is a Literal type, or the names themselves."""
    if value not in (names := get_args(choices) or tuple(choices)):
        raise ValueError(f"{name} must be one of {', '.join(names)}, got {value!r}")


def check_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = int(value)
    if number < low or (high is not None and number > high):
        rule = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {rule}, got {number}")
    return number


def check_number(name: str, value: object, interval: str) -> float:
    """`interval` is written as in mathematics, such as "(0, 1]" or "[0, inf)"."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    low, high = map(float, interval[1:-1].split(","))
    above = number >= low if interval[0] == "[" else number > low
    below = number <= high if interval[-1] == "]" else number < high
    if not (above and below):
        raise ValueError(f"{name} must be in {interval}, got {value}")
    return number
