"""OpenAI's Batch API, whose output has the replies and whose input has their prompts."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from stanchion.common.files.fields import Row
from stanchion.common.files.tables import Record, read_table, suffix_of


def _is_request(row: Row) -> bool:
    return "custom_id" in row and "body" in row and "response" not in row


def _is_result(row: Row) -> bool:
    is_reply = isinstance(reply := row.get("response"), dict) and "status_code" in reply
    is_failure = reply is None and {"response", "error"} <= row.keys() and len(row) <= 4
    return "custom_id" in row and "body" not in row and (is_reply or is_failure)


def joined(records: Iterable[Record]) -> Iterator[Record]:
    """A result with its request's `body`, once both have come. Other rows pass as they are."""
    requests: dict[Any, Record] = {}
    results: dict[Any, Record] = {}
    pairs = 0
    for record in records:
        if not (_is_request(row := record.fields) or _is_result(row)):
            yield record
            continue
        name, own = str(row["custom_id"]), requests if _is_request(row) else results
        if own.setdefault(name, record) is not record:
            raise ValueError(f"{record.place}: the custom_id {name!r} appears twice")
        if name in requests and name in results:
            (place, result), body = results.pop(name), requests.pop(name).fields["body"]
            pairs += 1
            yield Record(place, result | {"body": body})
    for name, (place, _) in results.items():
        raise ValueError(
            f"{place} is a batch's reply, but no request has its custom_id {name!r}; "
            "give the batch's input file too"
        )
    for place, request in requests.values():
        if not pairs:
            raise ValueError(f"{place} is a batch's request; give the batch's output file too")
        yield Record(place, request | {"response": None})  # which fails, so that it is not lost


def with_requests(paths: list[Path]) -> list[Path]:
    """For a batch's output alone, the one file in its folder that has all of its requests."""
    if len(paths) > 1 or not (wanted := _names(paths[0], _is_result)):
        return sorted(paths, key=lambda path: not _names(path, _is_request))
    found = [p for p in sorted(paths[0].parent.iterdir()) if wanted <= _names(p, _is_request)]
    if len(found) > 1:
        names = " and ".join(path.name for path in found)
        raise ValueError(f"{paths[0]} is a batch's output, and {names} fit it; give its input too")
    for path in found:
        warnings.warn(f"the requests of {paths[0].name} are taken from {path}", stacklevel=1)
    return [*found, *paths]


def _names(path: Path, is_of_the_kind: Callable[[Row], bool]) -> set[str]:
    """The ids of the rows of that kind with which a file opens."""
    names = set()
    if suffix_of(path) in (".jsonl", ".json", ".ndjson") and path.is_file():
        with suppress(OSError, ValueError):
            for _, row in takewhile(lambda each: is_of_the_kind(each.fields), read_table(path, [])):
                names.add(str(row["custom_id"]))
    return names
