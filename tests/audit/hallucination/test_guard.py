import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.chat import ChatCompletionMessage

from stanchion.audit.hallucination import Calibration, Detector, Guard
from stanchion.audit.hallucination.checking.measuring import Models
from tests.audit.hallucination.test_logs import (
    CALL,
    FAST,
    POLICY,
    QUESTION,
    RIGHT,
    RULES,
    WRONG,
    chat,
    labelled_rows,
)

SHOWN = chat("system", POLICY, "user", QUESTION)
BARE = chat("system", RULES, "user", "What is the capital of France?")


def both_ways(guard, *arguments, **options):
    return guard.check(*arguments, **options), asyncio.run(guard.acheck(*arguments, **options))


@pytest.mark.parametrize("answer", [RIGHT, WRONG])
def test_it_gives_the_detectors_verdict_however_it_is_asked(answer):
    guard, found = Guard(fast=True), FAST.score(QUESTION, context=POLICY, response=answer)
    message = ChatCompletionMessage(role="assistant", content=answer)
    for check in (
        *both_ways(guard, SHOWN, answer),
        *both_ways(guard, [*SHOWN, message], message),
        *both_ways(guard, QUESTION, answer, context=POLICY),
        *both_ways(guard, chat("system", RULES, "user", QUESTION), answer, context=[POLICY]),
    ):
        assert (check.risk, check.sentences, check.error) == (found.risk, found.sentences, None)
        assert check.flagged == (answer == WRONG)
    assert Guard(fast=True, threshold=found.risk).check(SHOWN, answer).flagged


@pytest.mark.parametrize(
    ("messages", "answer", "cause"),
    [
        (BARE, "Paris.", "no evidence"),
        ([], RIGHT, "list of messages"),
        (SHOWN, {"score": 1}, "must be text"),
        (SHOWN, "a " * 2_100_000, "at most 4,000,000"),
    ],
    ids=range(4),
)
def test_what_cannot_be_judged_is_flagged_with_its_cause(messages, answer, cause):
    for check in both_ways(Guard(fast=True, threshold=1), messages, answer):
        assert (check.flagged, check.risk, cause in check.error) == (True, None, True)


def test_only_calls_and_greetings_pass_without_a_verdict():
    guard, earlier = Guard(fast=True), [*SHOWN, *chat("assistant", RIGHT, "user", QUESTION)]
    assert not guard.check(BARE, {"content": None, "tool_calls": [CALL]}).flagged
    assert not guard.check(SHOWN, "Hello! How can I help you today?").flagged
    assert guard.check(SHOWN, {"content": WRONG, "tool_calls": [CALL]}).flagged
    for nothing in (None, "", "<think>30 days"):
        assert (check := guard.check(earlier, nothing)).flagged
        assert check.kind == "empty"


def test_without_a_context_it_asks_the_server(mock_server):
    cities = ["Paris.", "It is Paris."] * 3
    server, requests = mock_server(lambda body: (200, cities[: body.get("n", 1)]))
    guard = Guard(fast=True, server=server)
    assert not guard.check(SHOWN, RIGHT).flagged
    assert not requests
    assert [c.flagged for a in ("Paris.", "Berlin.") for c in both_ways(guard, BARE, a)] == [
        0,
        0,
        1,
        1,
    ]
    assert all((r["messages"], r["n"], "max_tokens" in r) == (BARE, 5, False) for r in requests)


def test_a_server_that_fails_or_is_late_flags_the_answer(mock_server):
    release = threading.Event()
    late, _ = mock_server(lambda _: (release.wait(30) and 200, ["Paris."]))
    closed, _ = mock_server(lambda _: (401, {}))
    for server, deadline, cause in [(late, 0.2, "deadline"), (closed, None, "401")]:
        guard = Guard(fast=True, deadline=deadline, server=server)
        for check in both_ways(guard, BARE, "Paris."):
            assert (check.flagged, cause in check.error) == (True, True)
    release.set()


def test_concurrent_calls_share_batches_and_keep_their_own_verdicts(monkeypatch):
    guard, sizes, infer = Guard(), [], Models.infer
    answers = [f"We pay for it. Refunds are accepted for {k} days." for k in range(24, 36)]
    alone = [guard.check(SHOWN, answer).risk for answer in answers]

    def counted(self, pairs, terms):
        sizes.append(len(pairs))
        time.sleep(0.2)  # for the others to arrive in
        return infer(self, pairs, terms)

    async def together():
        return await asyncio.gather(*(guard.acheck(SHOWN, answer) for answer in answers))

    monkeypatch.setattr(Models, "infer", counted)
    with ThreadPoolExecutor(12) as pool:
        checks = [*pool.map(guard.check, [SHOWN] * 12, answers), *asyncio.run(together())]
    assert [check.risk for check in checks] == pytest.approx(alone * 2, abs=0.02)
    assert sum(sizes) == 48
    assert len(sizes) <= 8
    assert min(alone) == alone[6] < 0.5


def test_a_calibration_brings_its_tier_and_decides(tmp_path):
    rows = list(FAST.score_rows(labelled_rows()))
    Calibration.fit(rows).save(path := tmp_path / "c.safetensors")
    check = Guard(calibration=path).check(SHOWN, WRONG)
    found = Detector(calibration=path).score(QUESTION, context=POLICY, response=WRONG)
    assert (check.risk, check.p_wrong, check.flagged) == (found.risk, found.p_wrong, True)
    own = Calibration.fit([row | {"own": row["risk"]} for row in rows], signals=["own"])
    with pytest.raises(ValueError, match="a guard has no own"):
        Guard(calibration=own)


def test_the_fast_tier_loads_no_torch_outlives_a_fork_and_tells_a_tracer():
    program = f"""
import os, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from stanchion.audit.hallucination import Guard

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
guard = Guard(fast=True, deadline=20)
with trace.get_tracer("app").start_as_current_span("chat"):
    check = guard.check({SHOWN!r}, {WRONG!r})
guard.check("Why?", "So.")
judged, failed = spans = exporter.get_finished_spans()
assert [[e.name for e in span.events] for span in spans] == [["gen_ai.evaluation.result"]] * 2
assert judged.name == "chat" and "Refunds" not in judged.to_json()
assert judged.events[0].attributes["gen_ai.evaluation.score.value"] == check.risk
assert failed.events[0].attributes["gen_ai.evaluation.score.label"] == "flagged"
if not os.fork():
    os._exit(guard.check({SHOWN!r}, {WRONG!r}) != check)
assert os.wait()[1] == 0 and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
