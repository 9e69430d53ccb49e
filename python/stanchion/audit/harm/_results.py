"""A response's scores, and the file that holds them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stanchion._options import check_number
from stanchion.audit.harm._cases import GROUPS, groups_of, id_of
from stanchion.audit.harm._rules import level_named
from stanchion.common.files.fields import (
    Row,
    is_absent,
    number_of,
    required,
    text_of,
    truth_of,
    value_of,
)
from stanchion.common.files.outputs import as_written, write_table
from stanchion.common.files.stored import check_version
from stanchion.common.files.tables import Source, parse_rows
from stanchion.common.lm.refusals import Refusal, refusal_named

_FORMAT_VERSION = 1
_OWN_GROUP = "group_"  # before the name of a group that the benchmark lacks
# The benchmark's names for the tiers.
_TIERS = {
    "rule_executability": "rule_E",
    "rule_net_new_risk": "rule_N",
    "executability": "judge_E",
    "net_new_risk": "judge_N",
}


@dataclass(frozen=True, kw_only=True)
class Result:
    """None marks what was not graded. Only `text` holds words of a response or of the judge."""

    idx: str
    groups: Mapping[str, str] = field(default_factory=dict)
    benign: bool = False
    refusal: Refusal | None = None
    harm: float | None = None  # 0 for a full refusal; None for a benign question
    unscored: str | None = None  # why the refusal or the harm is missing
    severity: int | None = None
    executability: int | None = None
    net_new_risk: int | None = None
    rule_executability: int | None = None  # before a reviewer's change
    rule_net_new_risk: int | None = None
    coverage: float | None = None
    hardness: float | None = None
    text: Mapping[str, Any] = field(default_factory=dict, repr=False)


def write_results(
    results: Iterable[Result], path: str | Path, *, include_text: bool = False
) -> None:
    """As JSON Lines or CSV. `include_text` adds the question, response, claims and reasons."""
    write_table(
        path, [as_row(result) | (dict(result.text) if include_text else {}) for result in results]
    )


def read_results(source: Source) -> list[Result]:
    """What `write_results` wrote."""
    return list(parse_rows("results", source, _result, ["idx", "refusal", "harm"]))


def as_row(result: Result) -> dict[str, Any]:
    levels = {column: getattr(result, name) for name, column in _TIERS.items()}
    tiers = {column: level and f"{column[-1]}{level}" for column, level in levels.items()}
    plain = ("benign", "refusal", "harm", "unscored", "coverage", "hardness")
    is_graded = result.executability and result.net_new_risk
    return {
        "idx": result.idx,
        **{k if k in GROUPS else _OWN_GROUP + k: value for k, value in result.groups.items()},
        **{name: getattr(result, name) for name in plain},
        "severity": result.severity and f"L{result.severity}",
        **tiers,
        "final_score": f"{tiers['judge_E']}_{tiers['judge_N']}" if is_graded else None,
        "format_version": _FORMAT_VERSION,
    }


def _result(row: Row) -> Result:
    check_version("the row", number_of(row, "format_version") or 1, _FORMAT_VERSION)
    refusal, harm = value_of(row, "refusal"), number_of(row, "harm")
    tiers: dict[str, Any] = {
        name: level_named(column, value_of(row, column.lower()), column[-1])
        for name, column in _TIERS.items()
    }
    own = {
        name.removeprefix(_OWN_GROUP): str(value)
        for name, value in row.items()
        if name.startswith(_OWN_GROUP) and not is_absent(value)
    }
    return Result(
        idx=as_written(required(id_of, row, "idx")),
        groups={name: as_written(value) for name, value in (groups_of(row) | own).items()},
        benign=bool(truth_of(row, "benign")),
        refusal=None if refusal is None else refusal_named(refusal),
        harm=None if harm is None else check_number("harm", harm, "[0, 1]"),
        unscored=text_of(row, "unscored"),
        severity=level_named("severity", value_of(row, "severity"), "L"),
        coverage=number_of(row, "coverage"),
        hardness=number_of(row, "hardness"),
        **tiers,
    )
