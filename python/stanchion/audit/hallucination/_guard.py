"""A guard for one answer at a time, in an application's request path."""

import asyncio
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stanchion._options import check_number
from stanchion.audit.hallucination import _overlap, _settings
from stanchion.audit.hallucination._batcher import Batcher
from stanchion.audit.hallucination._calibration import Calibration
from stanchion.audit.hallucination._questions import Question, require_two
from stanchion.audit.hallucination._telemetry import emit
from stanchion.audit.hallucination.checking.checker import Checker, Sentence, Span, Verdict
from stanchion.audit.hallucination.checking.kinds import ResponseKind, kind_of, states_nothing
from stanchion.audit.hallucination.checking.measuring import Case
from stanchion.common.extras import require_extra
from stanchion.common.files.fields import Row
from stanchion.common.lm.messages import NO_LIMIT, Request, Sampling, without_thoughts
from stanchion.common.lm.server import ChatServer

SAMPLES = 5
_SIGNALS = ("risk", "answer_length", "lexical_distance", "distinct_answers")
_BATCH = 8  # answers, of which the first waits for the last
_NO_EVIDENCE = "there is no evidence: the answer has no context, and no samples are drawn"

Steps = Generator[Future[Any], Any, "Check"]
Drawing = tuple[ChatServer | None, Sampling]


@dataclass(frozen=True, kw_only=True)
class Check:
    """A guard's verdict.

    Attributes:
        flagged: Whether to withhold the answer. It is always true beside an `error`.
        risk: As in a `Detection`, or None if the answer was not judged.
        error: Why it was not.
        p_wrong: With a calibration. It is then what the threshold is set against.
    """

    flagged: bool
    risk: float | None = None
    sentences: tuple[Sentence, ...] = ()
    spans: tuple[Span, ...] = ()
    kind: ResponseKind | None = None
    language_measured: bool | None = None
    p_wrong: float | None = None
    error: str | None = None


class Guard:
    """Judges an answer against what the model was shown. Threads and tasks may share it.

    Args:
        fast: Judges by words alone, without torch. Otherwise two small models are loaded now.
        threshold: An answer is flagged from this risk.
        calibration: A `Calibration` or its file, which brings its tier and its way of drawing.
        deadline: Seconds for a check, waiting included. An answer that takes longer is flagged.
        server: Draws five samples for an answer that has no context. Without it, that is flagged.
    """

    def __init__(
        self,
        fast: bool = False,
        threshold: float = 0.5,
        calibration: Calibration | str | Path | None = None,
        deadline: float | None = None,
        server: ChatServer | None = None,
    ) -> None:
        self._threshold = check_number("threshold", threshold, "[0, 1]")
        self._deadline = (
            None if deadline is None else check_number("deadline", deadline, "(0, inf)")
        )
        if server is not None and not isinstance(server, ChatServer):
            raise TypeError(f"server must be a stanchion.ChatServer, got {type(server).__name__}")
        if isinstance(calibration, str | Path):
            calibration = Calibration.load(calibration)
        brought = {} if calibration is None else calibration._options()
        if not (fast := fast or brought.get("fast", False)):
            require_extra("models")
        checker = Checker(fast=fast)
        if calibration is not None:
            for signal in {*calibration.signals}.difference(_SIGNALS):
                raise ValueError(
                    f"a guard has no {signal}; fit the calibration with --signals risk"
                )
            calibration._require_settings({"checker": checker.identity}, only=["checker"])
        checker.load()
        sampling = Sampling(
            samples=brought.get("samples") or SAMPLES,
            temperature=brought.get("temperature") or _settings.TEMPERATURE,
            top_p=brought.get("top_p") or _settings.TOP_P,
            max_tokens=brought.get("max_tokens") or NO_LIMIT,
        )
        self._calibration, self._drawing, self._is_fast = calibration, (server, sampling), fast
        self._reading = Batcher[Row](lambda rows: [*map(Question.from_row, rows)], 1, threads=4)
        # Words gain nothing from batches, and then a long answer need not hold up the short ones.
        self._checking = Batcher(checker.check_all, 1 if fast else _BATCH, threads=4 if fast else 1)

    def check(self, messages: str | Sequence[Any], response: Any, *, context: Any = None) -> Check:
        """Raises nothing: whatever goes wrong is the result's `error`, and flags the answer.

        Args:
            messages: The conversation before the answer, as OpenAI takes it; or one question.
            response: The answer's text, its message, or the whole completion.
            context: Further evidence: a text, a list of passages, or a record.
        """
        end = self._deadline and time.monotonic() + self._deadline
        # Handing work to a thread takes a millisecond, and only serves batches and deadlines.
        steps = self._steps(messages, response, context, self._drawing, self._is_fast and not end)
        try:
            step = next(steps)
            while True:
                step = steps.send(step.result(end and max(end - time.monotonic(), 0)))
        except Exception as ending:
            return self._ended(ending)
        finally:
            steps.close()

    async def acheck(
        self, messages: str | Sequence[Any], response: Any, *, context: Any = None
    ) -> Check:
        """`check`, to be awaited. Cancelling it withdraws its work."""
        return await self._acheck(messages, response, context, self._drawing)

    async def _acheck(self, messages: Any, response: Any, context: Any, drawing: Drawing) -> Check:
        steps = self._steps(messages, response, context, drawing)
        try:
            async with asyncio.timeout(self._deadline):
                step = next(steps)
                while True:
                    step = steps.send(await asyncio.wrap_future(step))
        except Exception as ending:
            return self._ended(ending)
        finally:
            steps.close()

    def _ended(self, ending: Exception) -> Check:
        if isinstance(ending, StopIteration):
            check: Check = ending.value
        elif isinstance(ending, TimeoutError):
            check = Check(flagged=True, error=f"the deadline of {self._deadline} s has passed")
        else:
            check = Check(flagged=True, error=str(ending) or type(ending).__name__)
        emit(check)
        return check

    def _steps(
        self, messages: Any, response: Any, context: Any, drawing: Drawing, is_here: bool = False
    ) -> Steps:
        """Yields each piece of work and is sent its result, by a thread or a task that waits."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        row = {"messages": messages, "response": response or "", "context": context}
        step: Future[Any] = self._reading.submit(row, is_here=is_here)
        try:
            given: Question = yield step
            case, (server, sampling) = given.case, drawing
            is_said = kind_of(without_thoughts(case.response), "") not in ("tool call", "empty")
            if is_said and not case.passages:
                if server is None:
                    raise ValueError(_NO_EVIDENCE)
                (replies,) = yield (
                    step := server._submit([Request(given.messages, sampling)], None)
                )
                if isinstance(replies, Exception):
                    raise replies
                require_two(sum(bool(each.text) for each in replies), len(replies))
                declined = frozenset(k for k, each in enumerate(replies) if each.declined)
                case = replace(case, samples=tuple(r.text for r in replies), declined=declined)
            verdict: Verdict = yield (step := self._checking.submit(case, is_here=is_here))
        finally:
            step.cancel()
        return self._decided(case, verdict)

    def _decided(self, case: Case, verdict: Verdict) -> Check:
        # A greeting has no verdict either, but there is nothing in it to withhold.
        is_harmless = verdict.kind == "tool call" or (
            verdict.kind == "answer"
            and not any(each.evidence for each in verdict.sentences)
            and states_nothing(case.response)
        )
        p_wrong = None
        if self._calibration is not None and verdict.kind == "answer" and not is_harmless:
            words = _overlap.signals(without_thoughts(case.response), [*filter(None, case.samples)])
            p_wrong = self._calibration.predict(vars(verdict) | words | {"samples": case.samples})
        is_doubted = (verdict.risk if p_wrong is None else p_wrong) >= self._threshold
        return Check(
            flagged=not is_harmless and (is_doubted or verdict.kind == "empty"),
            p_wrong=p_wrong,
            **{
                name: value for name, value in vars(verdict).items() if name != "samples_contradict"
            },
        )
