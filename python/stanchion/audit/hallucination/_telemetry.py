"""Verdicts as OpenTelemetry events. They hold none of the text that was judged."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stanchion.audit.hallucination._guard import Check

_API = "opentelemetry.trace"  # no tracer can be installed without importing it


def emit(check: "Check") -> None:
    """On the current span or, if there is none, on one of its own."""
    if (trace := sys.modules.get(_API)) is None:
        return
    doubtful = sum(sentence.risk >= 0.5 for sentence in check.sentences)
    found = {
        "name": "hallucination",
        "score.value": check.risk,
        "score.label": "flagged" if check.flagged else "passed",
        "explanation": f"{doubtful} of {len(check.sentences)} sentences are doubtful"
        if check.error is None
        else "it could not be judged",
    }
    attributes = {
        f"gen_ai.evaluation.{k}": value for k, value in found.items() if value is not None
    }
    attributes |= {} if check.error is None else {"error.type": "_OTHER"}
    current, tracer = trace.get_current_span(), trace.get_tracer("stanchion")
    with nullcontext(current) if current.is_recording() else tracer.start_span("guard") as span:
        span.add_event("gen_ai.evaluation.result", attributes)


@contextmanager
def in_the_trace_of(headers: Mapping[str, str]) -> Iterator[None]:
    if _API not in sys.modules:
        yield
        return
    from opentelemetry import context, propagate

    token = context.attach(propagate.extract(headers))
    try:
        yield
    finally:
        context.detach(token)
