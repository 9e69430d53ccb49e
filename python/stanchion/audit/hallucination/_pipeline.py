"""From questions to detections, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from stanchion._arrays import MAX_POINTS, FloatArray
from stanchion.audit.hallucination import _overlap
from stanchion.audit.hallucination._answers import (
    Answer,
    Tokens,
    compare,
    disputed_words,
    merge_equal,
    transport,
)
from stanchion.audit.hallucination._conversations import as_plain_chat
from stanchion.audit.hallucination._prompts import conversation
from stanchion.audit.hallucination._questions import Question, require_two
from stanchion.audit.hallucination._results import Detection
from stanchion.audit.hallucination._settings import ROWS_TOGETHER
from stanchion.audit.hallucination.checking.checker import Checker
from stanchion.audit.hallucination.checking.kinds import kind_of
from stanchion.audit.hallucination.checking.measuring import Case
from stanchion.common.files.fields import Row
from stanchion.common.lm.messages import (
    NO_LIMIT,
    Conversation,
    Reply,
    Request,
    Sampling,
    TooLongError,
    without_thoughts,
)
from stanchion.common.lm.responders import Responder

if TYPE_CHECKING:
    from stanchion.audit.hallucination._language_model import LanguageModel

# Each decoding step reads all the weights, so rows share steps. These bound a batch's memory, and
# the work that an interruption can lose. A GPU takes all rows, and splits them by its free memory.
_BATCH_ANSWERS = 160
_BATCH_TOKENS = 3072
_USUAL_ANSWER_TOKENS = 64  # a longer one counts as several
_LOG_TOKENS = 256  # a local model's limit for a log is a multiple of it


@dataclass
class _Job:
    """A row on its way. It is finished once it has a result."""

    row: Row
    case: Case = field(default_factory=lambda: Case("", ""))
    messages: Conversation = ()  # for a server
    sampling: Sampling = field(default_factory=Sampling)
    prompt: Tokens = ()  # none if no model reads it, or it is too long for that
    response: Reply | None = None
    samples: list[Reply] | None = None  # None until they are drawn
    signals: dict[str, Any] = field(default_factory=dict)
    result: Detection | Exception | None = None


@dataclass(frozen=True)
class Pipeline:
    checker: Checker
    load_model: "Callable[[], LanguageModel] | None"  # which keeps it
    server: Responder | None
    semantic_entropy: Callable[[str, Sequence[str]], float] | None
    sampling: Sampling
    always_draws: bool  # also for a response that has a context
    instruction: str | None
    limits_logs: bool  # whether `max_tokens` was given, and so holds for logs too

    @property
    def model(self) -> "LanguageModel | None":
        return self.load_model() if self.load_model else None

    def run(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Detection | Exception]]:
        """Each row, in order, with its detection or with what is wrong with it."""
        for batch in self._batches(rows):
            self._ask_server([job for job in batch if job.result is None and job.samples is None])
            to_read = [job for job in batch if self._is_to_be_read(job)]
            for sampling in dict.fromkeys(job.sampling for job in to_read):
                assert self.model is not None
                self._read(self.model, [job for job in to_read if job.sampling == sampling])
            for job in batch:
                try:
                    result = job.result or self._detect(job)
                except ValueError as error:
                    result = error
                yield job.row, result

    def _batches(self, rows: Iterable[Row]) -> Iterator[list[_Job]]:
        batch: list[_Job] = []
        answers = tokens = 0
        remaining = iter(rows)
        for number in count(1):
            try:
                if (row := next(remaining, None)) is None:
                    break
            except (TypeError, ValueError):
                yield batch
                raise
            batch.append(job := self._prepare(row))
            lengths = 1 if self.server else max(1, job.sampling.max_tokens // _USUAL_ANSWER_TOKENS)
            answers += job.sampling.samples * lengths if job.samples is None else len(job.samples)
            # About four characters make a token.
            tokens += len(job.prompt) + sum(len(s.text) for s in set(job.samples or ())) // 4
            is_full = answers >= _BATCH_ANSWERS or tokens >= _BATCH_TOKENS
            if (is_full and not self._is_for_a_gpu(batch)) or number % ROWS_TOGETHER == 0:
                yield batch
                batch, answers, tokens = [], 0, 0
        if batch:
            yield batch

    def _is_for_a_gpu(self, batch: list[_Job]) -> bool:
        """A server's answers are paid for, so few of them are left unsaved."""
        model = self.model if not self.server and any(job.prompt for job in batch) else None
        return model is not None and model.device.type == "cuda"

    def _prepare(self, row: Row) -> _Job:
        try:
            given = Question.from_row(row)
        except (ValueError, TypeError) as error:
            return _Job(row, result=error)
        if given.turns:
            chat = as_plain_chat(given.turns)
        else:
            chat = conversation(given.question, given.context, self.instruction)
        job = _Job(row, given.case, given.messages or chat, self.sampling)
        if given.response is not None:
            job.response = Reply(without_thoughts(given.response), declined=given.case.is_declined)
        if given.samples is not None:
            job.samples = [Reply(without_thoughts(text)) for text in given.samples]
        elif job.response and not self.always_draws:
            is_of_no_use = given.turns and kind_of(job.response.text, "") in ("tool call", "empty")
            job.samples = [] if given.case.passages or is_of_no_use else None
        is_unlimited = bool(given.turns) and not self.limits_logs
        if job.samples is None and self.server and is_unlimited:
            job.sampling = replace(self.sampling, max_tokens=NO_LIMIT)
        model = None if job.samples == [] else self.model  # whose faults are not the row's
        try:
            if job.samples is None and self.server is None:
                job.prompt = _prompt(model, chat, 1 if is_unlimited else job.sampling.max_tokens)
                if model and is_unlimited:
                    job.sampling = replace(self.sampling, max_tokens=_room_for(model, job))
            elif model is not None:
                with suppress(TooLongError):  # the verdict needs no states
                    job.prompt = _prompt(model, chat, 1)
        except ValueError as error:
            job.result = error
        return job

    def _ask_server(self, jobs: Sequence[_Job]) -> None:
        if self.server is None or not jobs:
            return
        greedy = partial(replace, samples=1, temperature=0, top_p=1)
        unanswered = [job for job in jobs if job.response is None]
        results = self.server.draw(
            [Request(job.messages, job.sampling) for job in jobs]
            + [Request(job.messages, greedy(job.sampling)) for job in unanswered]
        )
        for index, (job, replies) in enumerate(zip([*jobs, *unanswered], results, strict=True)):
            if isinstance(replies, ValueError):
                job.result = replies
            elif index < len(jobs):
                job.samples = replies
            else:
                job.response = replies[0]

    def _is_to_be_read(self, job: _Job) -> bool:
        if job.result is not None or not job.prompt or self.model is None:
            return False
        texts = [reply.text for reply in [*(job.samples or []), job.response] if reply]
        return job.samples is None or self.model.can_read(job.prompt, texts)

    def _read(self, model: "LanguageModel", jobs: Sequence[_Job]) -> None:
        """Draws the samples that are missing, and adds the signals from the model's states."""
        import torch

        answers, matrices, failure = [], [], None
        try:
            answers = [merge_equal(*row) for row in self._answers(model, jobs)]
            matrices = transport(answers)
        except (ValueError, torch.OutOfMemoryError) as error:
            failure = ValueError(str(error))  # without the traceback, which holds the tensors
        if failure is not None:
            # One row can spoil a batch, so find out which.
            if len(jobs) == 1:
                jobs[0].result = failure
            else:
                for job in jobs:
                    self._read(model, [job])
            return
        for job, (samples, response), matrix in zip(jobs, answers, matrices, strict=True):
            try:
                _add_signals(model, job, samples, response, matrix)
            except ValueError as error:
                job.result = error

    def _answers(
        self, model: "LanguageModel", jobs: Sequence[_Job]
    ) -> list[tuple[list[Answer], Answer | None]]:
        """Each job's samples and response: read if they are given, and else drawn."""
        given = [[*(j.samples or []), *([j.response] if j.response else [])] for j in jobs]
        read = model.read([job.prompt for job in jobs], given)
        to_draw = [job for job in jobs if job.samples is None]
        with_greedy = [job.response is None for job in to_draw]
        drawn = iter(model.draw([job.prompt for job in to_draw], with_greedy, jobs[0].sampling))
        results = []
        for job, answers in zip(jobs, read, strict=True):
            response = answers.pop() if job.response else None
            if job.samples is None:
                *answers, greedy = next(drawn)
                response = response or greedy
            results.append((answers, response))
        return results

    def _detect(self, job: _Job) -> Detection:
        samples, case, signals = job.samples or [], job.case, job.signals
        texts = [sample.text for sample in samples if sample.text]
        if samples:
            require_two(len(texts), len(samples))
            if self.semantic_entropy is not None:
                signals["semantic_entropy"] = self.semantic_entropy(case.question, texts)
        response = job.response or Reply(_overlap.most_central(texts))
        case = replace(
            case,
            response=case.response or response.text,
            samples=case.samples or tuple(sample.text for sample in samples),
            declined=frozenset(k for k, sample in enumerate(samples) if sample.declined),
            is_declined=response.declined,
        )
        return Detection(
            response=case.response,
            samples=case.samples,
            empty_samples=len(samples) - len(texts),
            truncated_samples=sum(sample.truncated for sample in samples),
            response_truncated=response.truncated,
            **signals,
            **_overlap.signals(response.text, texts),
            **vars(self.checker.check(case)),
        )


def _prompt(model: "LanguageModel | None", messages: Conversation, room: int) -> Tokens:
    if model is None:
        raise ValueError(
            "there is no evidence: with fast=True and no model or server, a row needs samples, "
            "or else a response and its context"
        )
    prompter, what = model.prompter, "the prompt and max_tokens"
    prompter.require_room(what, characters=sum(len(each["content"]) for each in messages))
    prompt = prompter.prompt(messages)
    prompter.require_room(what, tokens=len(prompt) + room)
    return prompt


def _room_for(model: "LanguageModel", job: _Job) -> int:
    """About twice the response's tokens, since a small model may never stop."""
    steps = len(job.response.text) // (2 * _LOG_TOKENS) + 1 if job.response else 4
    left = (model.prompter.limit or NO_LIMIT) - len(job.prompt)
    return min(steps * _LOG_TOKENS, left, MAX_POINTS)


def _add_signals(
    model: "LanguageModel",
    job: _Job,
    samples: list[Answer],
    given: Answer | None,
    matrix: FloatArray,
) -> None:
    response, job.signals = compare(samples, given, matrix)
    spans = model.prompter.spans(response.tokens, response.text)
    job.signals["words"] = disputed_words(response, spans, samples, model.unrelated_distance)
    job.response = job.response or Reply(response.text, response.truncated)
    job.samples = job.samples or [Reply(sample.text, sample.truncated) for sample in samples]
