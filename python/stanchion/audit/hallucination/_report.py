"""Scored rows as one page, which needs no network."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path
from typing import Any

from stanchion.audit.hallucination import _rows
from stanchion.audit.hallucination._labelled import is_wrong
from stanchion.audit.hallucination._questions import PROVENANCE
from stanchion.common.files.fields import Row, value_of
from stanchion.common.files.outputs import check_output
from stanchion.common.files.stored import digest, replace_atomically, to_json
from stanchion.common.files.tables import parse_rows

MAX_ROWS = 100_000
_LONGEST_QUESTION = 1000  # characters; of a longer one, both ends are shown
_FOR_CALIBRATION = (*_rows.SIGNALS, "p_wrong", "kind", "samples_contradict")


def write_report(scores: str | Path, output: str | Path) -> int:
    """Writes the detector's output as an HTML page, which it replaces. Returns the rows."""
    scores, output = Path(scores), Path(output)
    check_output(output, scores, overwrite=True, suffixes=(".html", ".htm"))
    rows, settings = list[Row](), dict[str, int]()

    def shown(row: Row) -> dict[str, Any]:
        if len(rows) == MAX_ROWS:
            raise ValueError(f"a report may have {MAX_ROWS:,} rows; split the file")
        _rows.require_as_written(row := _rows.restored(row))
        if row[_rows.ERROR] is None and not _rows.has_verdict(row):
            raise ValueError("it has no risk yet; run the same `stanchion detect` again to add it")
        own = to_json({k: v for k, v in row[PROVENANCE].items() if k != "input"}).decode()
        return _shown(row) | {"settings": settings.setdefault(own, len(settings))}

    rows.extend(parse_rows("scores", scores, shown, [_rows.ERROR]))
    data = {"name": scores.name, "fields": _FOR_CALIBRATION, "settings": [*settings], "rows": rows}
    # A reader's marks are kept under this key, and stay valid while the answers are the same.
    data["key"] = digest([[row["question"], row["response"]] for row in rows])
    with replace_atomically(output) as file:
        file.write(_page(data))
    return len(rows)


def _shown(row: Row) -> dict[str, Any]:
    question, response = (str(value_of(row, name) or "") for name in ("question", "response"))
    if len(question) > _LONGEST_QUESTION:
        question = f"{question[: _LONGEST_QUESTION // 2]} … {question[-_LONGEST_QUESTION // 2 :]}"
    found = {"question": question, "response": response, "id": value_of(row, "id")}
    found["id"] = str(next((v for v in (found["id"], value_of(row, "custom_id")) if v), ""))
    if row[_rows.ERROR] is not None:
        return found | {"error": str(row[_rows.ERROR])}
    return found | {
        "wrong": is_wrong(row),
        "values": [row.get(name) for name in _FOR_CALIBRATION],
        "samples": _rows.usable_samples(row),
        "english": row.get("language_measured"),
        "spans": [(span["start"], span["end"]) for span in row["spans"]],
        "sentences": [
            (each["start"], each["end"], round(each["risk"], 3), *_evidence(each["evidence"]))
            for each in row["sentences"]
        ],
    }


def _evidence(evidence: Row | None) -> tuple[Any, ...]:
    return (evidence.get("source"), evidence.get("text")) if evidence else ()


def _page(data: dict[str, Any]) -> bytes:
    folder = files(__package__) / "report"
    style = (folder / "page.css").read_bytes()
    script = b"".join((folder / name).read_bytes() for name in ("curves.js", "page.js"))
    parts = {
        b"/*style*/": style,
        b"/*script*/": script,
        b"STYLE_HASH": base64.b64encode(hashlib.sha256(style).digest()),
        b"SCRIPT_HASH": base64.b64encode(hashlib.sha256(script).digest()),
        # Last, since users' text may spell the others. Without "<", none can end the element.
        b"/*data*/": to_json(data).replace(b"<", b"\\u003c"),
    }
    page = (folder / "page.html").read_bytes()
    for mark, part in parts.items():
        page = page.replace(mark, part, 1)
    return page
